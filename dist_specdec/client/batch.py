"""Feeding an engine more requests than it runs at once."""

import queue
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from dist_specdec.config.request import Request
from dist_specdec.driver.interfaces import Cancel, DriverApi
from dist_specdec.errors import Error, QueueFullError
from dist_specdec.results import Delta, Result

_RETRY_S = 0.1  # between attempts on a full queue

# An index for the result, and a request or the error that stood in its way.
Job = tuple[int, Request | Error]


def as_finished(
    driver: DriverApi, jobs: Iterable[Job], window: int | None = None
) -> Iterator[Result]:
    """Run the jobs, and yield each result as it finishes. A refused job yields one with an error.

    `window` requests are kept open: by default, enough that the batch never waits for the client.
    Closing the iterator cancels those that are open.
    """
    window = window or 2 * driver.status().max_batch
    pending = deque(jobs)
    finished: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
    cancels: dict[int, Cancel] = {}

    def deliver(index: int, delta: Delta) -> None:
        finished.put((index, delta))

    try:
        while pending or cancels:
            while pending and len(cancels) < window and finished.empty():
                index, request = pending.popleft()
                try:
                    if isinstance(request, Error):
                        raise request
                    cancels[index] = driver.submit(request, partial(deliver, index))
                except QueueFullError:
                    pending.appendleft((index, request))
                    break
                except Error as error:
                    yield Result("error", index, error=str(error))
            if cancels:
                index, delta = finished.get()
                assert delta.result
                del cancels[index]
                delta.result.index = index
                yield delta.result
            elif pending:  # other clients have filled the queue
                time.sleep(_RETRY_S)
    finally:
        for cancel in cancels.values():
            cancel()

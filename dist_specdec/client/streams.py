"""Iterators over one request's deltas."""

import asyncio
import contextlib
import queue
import weakref
from collections.abc import Callable
from typing import Self

from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.errors import Error
from dist_specdec.results import Delta, FailedDelta, Result
from dist_specdec.runtime.workers import Workers

Submit = Callable[[Deliver], Cancel]  # `DriverApi.submit`, with its request filled in

# The event loop's own pool has few threads, which slow submissions would take from everyone.
_SUBMITTERS = Workers(width=4)


class _BaseStream:
    """What both kinds of stream share: the result, and cancelling.

    A stream that is dropped cancels its request, so its `Deliver` must not refer back to it.
    """

    result: Result | None = None
    _cancel: Cancel | None = None
    _cancelled = False

    def cancel(self) -> None:
        """End the request early. What was produced still arrives, ending in "cancelled".

        Its KV pages are freed. Any thread may call this, and it does nothing once the request ends.
        """
        self._cancelled = True
        if self._cancel:
            self._cancel()

    def _hold(self, cancel: Cancel) -> None:
        """Keep a submitted request's `cancel`, and have it called if this stream is dropped."""
        self._cancel = weakref.finalize(self, cancel)
        if self._cancelled:  # while another thread was submitting
            self._cancel()

    def _take(self, delta: Delta) -> Delta:
        """Note the result that a delta may carry, and return the delta or raise its error."""
        self.result = delta.result
        if isinstance(delta, FailedDelta):
            raise delta.error
        return delta


class Stream(_BaseStream):
    """An iterator over one request's `Delta`s, as `Engine.stream` returns it.

    `result` is set once the last delta has been read. Closing the stream, leaving its `with` or
    dropping it cancels the request.
    """

    def __init__(self, submit: Submit) -> None:
        self._deltas: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self._hold(submit(self._deltas.put))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if self.result:
            raise StopIteration
        return self._take(self._deltas.get())

    def close(self) -> None:
        """The same as `cancel`."""
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_BaseStream):
    """An asynchronous iterator over one request's `Delta`s, as `Engine.astream` returns it.

    The first read submits the request, and `result` is set by the last. Closing the stream,
    dropping it or cancelling a task that waits on it cancels the request.
    """

    def __init__(self, submit: Submit) -> None:
        self._submit: Submit | None = submit
        self._deltas: asyncio.Queue[Delta] = asyncio.Queue()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self.result:
            raise StopAsyncIteration
        submit = self._submit  # None after the first read
        self._submit = None
        if submit and self._cancelled:
            last = Delta("", [], finish_reason="cancelled", result=Result("cancelled"))
            return self._take(last)
        try:
            if submit:
                await self._open(submit)
            return self._take(await self._deltas.get())
        except asyncio.CancelledError:
            self.cancel()
            raise

    async def aclose(self) -> None:
        """The same as `cancel`."""
        self.cancel()

    async def _open(self, submit: Submit) -> None:
        """Submit the request from a thread, since that blocks.

        If this fails, no delta may ever come, so the stream is over.
        """
        deliver = _onto_loop(self._deltas)
        try:
            await asyncio.wrap_future(_SUBMITTERS.submit(lambda: self._hold(submit(deliver))))
        except Error as error:
            self.result = Result("error", error=str(error))
            raise
        except asyncio.CancelledError:
            self.result = Result("cancelled")
            raise


def _onto_loop(deltas: asyncio.Queue[Delta]) -> Deliver:
    """A `Deliver` for any thread, which queues each delta on the running event loop."""
    loop = asyncio.get_running_loop()

    def deliver(delta: Delta) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

    return deliver

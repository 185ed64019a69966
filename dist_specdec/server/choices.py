"""One HTTP request's choices in the engine, and the output that its client has not yet taken."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from dist_specdec.config.request import Request
from dist_specdec.driver.interfaces import Cancel, DriverApi
from dist_specdec.results import Delta, FailedDelta, Result

_LARGEST_TAKE = 256  # deltas; what a slow reader has let pile up is rendered a part at a time


class Choices:
    """Submits a request's choices, and queues their deltas from the driver for the handler.

    Output waits here as tokens, so a slow reader costs at most its answer and stalls nobody.
    Waking the event loop takes a core from the ranks, so only a delta that is awaited, or that
    ends a choice, does that. `on_result` also hears of choices that were cancelled.
    """

    def __init__(self, requests: Sequence[Request], on_result: Callable[[Result], None]) -> None:
        self._requests = requests
        self._on_result = on_result
        self.unfinished = len(requests)
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._lock = threading.Lock()
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._cancels: dict[int, Cancel] = {}
        self._awaited = False  # `take` is waiting, so the next delta must wake the loop
        self._closed = False

    def submit(self, driver: DriverApi) -> None:
        """Submit every choice. It blocks, so it has a thread, and `close` may come meanwhile."""
        for index, request in enumerate(self._requests):
            if self._closed:
                return None
            cancel = driver.submit(request, partial(self._deliver, index))
            with self._lock:
                if not self._closed:
                    self._cancels[index] = cancel
                    continue
            return cancel()

    async def take(self) -> dict[int, Delta]:
        """What has arrived, joined into a delta for each choice. Waits until there is some."""
        while True:
            with self._lock:
                self._awaited = not self._deltas
                if self._deltas:
                    break
            self._woken.clear()
            await self._woken.wait()
        parts: dict[int, list[Delta]] = {}
        for _ in range(min(len(self._deltas), _LARGEST_TAKE)):
            index, delta = self._deltas.popleft()
            parts.setdefault(index, []).append(delta)
            if delta.result:
                self.unfinished -= 1
                self._cancels.pop(index, None)
                if isinstance(delta, FailedDelta):
                    raise delta.error
        return {index: _joined(deltas) for index, deltas in parts.items()}

    async def pause(self, interval: float) -> None:
        """Let output gather until a choice ends, or a clock that all streams share next ticks."""
        if self._deltas or not interval:
            return await asyncio.sleep(0)
        self._woken.clear()
        tick = self._loop.call_later(interval - self._loop.time() % interval, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            tick.cancel()

    def close(self) -> None:
        """Cancel the unfinished choices, and drop the output that was not taken."""
        with self._lock:
            self._closed = True
            self._deltas.clear()
        while self._cancels:
            self._cancels.popitem()[1]()

    def _deliver(self, index: int, delta: Delta) -> None:
        """Queue a delta. The driver calls this on its own thread."""
        with self._lock:
            awaited = self._awaited
            self._awaited = False
            if not self._closed:
                self._deltas.append((index, delta))
        if awaited or delta.result:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake, delta.result)

    def _wake(self, result: Result | None) -> None:
        self._woken.set()
        if result:
            self._on_result(result)


def _joined(deltas: list[Delta]) -> Delta:
    return Delta(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs or ()],
        finish_reason=deltas[-1].finish_reason,
        result=deltas[-1].result,
        prompt_logprobs=deltas[0].prompt_logprobs,
        fingerprint=deltas[-1].fingerprint,
    )

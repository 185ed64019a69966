"""A thread pool in which a slow task holds up no other."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from dist_specdec.errors import EngineError

T = TypeVar("T")

_PATIENCE_S = 0.05  # far longer than a usual prompt takes to tokenize, or a schema to compile
_MOST_THREADS = 2048  # more than the requests that a replica holds by default


class Workers(Executor):
    """An executor for submissions, which are usually quick, but can take seconds.

    Tasks start in order, `width` at a time. One that has run for `patience` seconds is *slow*: it
    gives up its place and adds another, so that getting past n slow tasks takes log n such waits.

    A thread lasts as long as its task, so there is nothing to shut down.
    """

    def __init__(self, width: int, patience: float = _PATIENCE_S) -> None:
        self._width = width
        self._patience = patience
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._running: dict[Future[Any], float] = {}  # when each will count as slow
        self._has_alarm = False

    def submit(self, task: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, partial(task, *arguments, **keywords)))
            self._start_waiting()
        return future

    def _start_waiting(self) -> None:
        """Start the tasks that have a place, and set an alarm for the others. Needs the lock."""
        while self._waiting and len(self._running) < _MOST_THREADS:
            now = time.monotonic()
            quick = [slow_at for slow_at in self._running.values() if slow_at > now]
            if len(quick) >= max(self._width, len(self._running) - len(quick)):
                return self._set_alarm(min(quick) - now)
            future, task = self._waiting.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                threading.Thread(target=self._run, args=(future, task), daemon=True).start()
            except RuntimeError as error:
                future.set_exception(EngineError(f"the process is out of threads: {error}"))
            else:
                self._running[future] = now + self._patience

    def _set_alarm(self, seconds: float) -> None:
        if not self._has_alarm:
            alarm = threading.Timer(seconds, self._on_alarm)
            alarm.daemon = True
            with contextlib.suppress(RuntimeError):  # out of threads, until a task ends
                alarm.start()
                self._has_alarm = True

    def _on_alarm(self) -> None:
        with self._lock:
            self._has_alarm = False
            self._start_waiting()

    def _run(self, future: Future[T], task: Callable[[], T]) -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            del self._running[future]
            self._start_waiting()
        del future  # an error's traceback has this frame, and the cycle would keep a large prompt

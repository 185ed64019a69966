"""A driver in another process: its server, and the proxy that clients hold."""

import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.loop import Cancel, Driver
from dist_specdec.errors import EngineError, Error
from dist_specdec.protocol import Notice
from dist_specdec.results import Delta, FailedDelta, Result, Status
from dist_specdec.runtime.link import Endpoint, Link, Listener, dial

log = logging.getLogger(__name__)

_HEARTBEAT_S = 2
_CLOSE_S = 2  # the driver's process ends next, so nothing is worth a longer wait
SILENCE_S = 60  # after which either end gives the other up

# A client sends (number, method, arguments). The server sends (number, value), where the value is
# that call's reply, its error or one of its deltas; or a `Notice`; or None as a heartbeat.
Outbox = queue.SimpleQueue[Any]
_END = object()


def _spawn(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _write(link: Link, outbox: Outbox, heartbeat: float | None) -> None:
    """Sending on a thread of its own keeps a slow peer from stalling anyone else."""
    with contextlib.closing(link), contextlib.suppress(ConnectionError):
        while True:
            try:
                message = outbox.get(timeout=heartbeat)
            except queue.Empty:
                message = None
            if message is _END:
                return
            link.send(message)


class DriverServer:
    def __init__(self, driver: Driver, host: str) -> None:
        self._driver, self._listener = driver, Listener(host, SILENCE_S)
        self._writers: dict[Outbox, threading.Thread] = {}
        self.endpoint = self._listener.endpoint
        _spawn(self._accept)

    def notify(self, notice: Notice) -> None:
        for outbox in list(self._writers):
            outbox.put(notice)

    def close(self) -> None:
        self._driver.close(_CLOSE_S)
        self._listener.close()
        for outbox, writer in list(self._writers.items()):
            outbox.put(_END)
            writer.join(_CLOSE_S)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept())

    def _serve(self, link: Link) -> None:
        client = _Client(self._driver)
        self._writers[client.outbox] = _spawn(_write, link, client.outbox, _HEARTBEAT_S)
        # A submission can take seconds to tokenize or compile, and a health check must not wait.
        with (
            contextlib.closing(client),
            ThreadPoolExecutor(1) as in_order,
            contextlib.suppress(ConnectionError),
        ):
            while True:
                number, method, arguments = link.receive()
                if method == "cancel":
                    in_order.submit(client.cancel, number)
                elif method == "submit":
                    in_order.submit(client.answer, number, client.submit, number, *arguments)
                else:
                    client.answer(number, getattr(self._driver, method), *arguments)
        del self._writers[client.outbox]


class _Client:
    """The server's side of one connection, and its open requests."""

    def __init__(self, driver: Driver) -> None:
        self.outbox: Outbox = queue.SimpleQueue()
        self._driver, self._lock = driver, threading.Lock()
        self._cancels: dict[int, Cancel | None] = {}

    def answer(self, number: int, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            reply = call(*arguments)
        except Error as error:
            reply = error
        except Exception as error:
            log.debug("A call to %s failed", call.__name__, exc_info=True)
            reply = EngineError(f"{call.__name__} failed in the driver: {error!r}")
        self.outbox.put((number, reply))

    def submit(self, number: int, request: Request) -> None:
        self._cancels[number] = None
        try:
            cancel = self._driver.submit(request, partial(self._deliver, number))
        except Exception:
            del self._cancels[number]
            raise
        with self._lock:
            if number in self._cancels:  # it may have finished already
                self._cancels[number] = cancel

    def cancel(self, number: int) -> None:
        if cancel := self._cancels.get(number):
            cancel()

    def close(self) -> None:
        for number in list(self._cancels):
            self.cancel(number)
        self.outbox.put(_END)

    def _deliver(self, number: int, delta: Delta) -> None:
        if delta.result:
            with self._lock:
                del self._cancels[number]
        self.outbox.put((number, delta))


class RemoteDriver:
    """Closing it only disconnects, which cancels this client's requests."""

    def __init__(self, endpoint: Endpoint) -> None:
        try:
            self._link = dial(endpoint, SILENCE_S)
        except ConnectionError as error:
            raise EngineError(f"cannot attach to the driver: {error}") from None
        self._outbox: Outbox = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._replies: dict[int, Future[Any]] = {}
        self._receivers: dict[int, Deliver] = {}
        self._ended: str | None = None
        _spawn(_write, self._link, self._outbox, None)
        self._reader = _spawn(self._read)

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        number = next(self._numbers)
        cancel = partial(self._outbox.put, (number, "cancel", ()))
        try:
            self._call(number, "submit", request, deliver=deliver)
        except BaseException:
            self._receivers.pop(number, None)
            cancel()  # after Ctrl-C, the driver may have taken it
            raise
        return cancel

    def status(self) -> Status:
        status: Status = self._call(next(self._numbers), "status")
        return status

    def plan(self) -> Plan:
        plan: Plan = self._call(next(self._numbers), "plan")
        return plan

    def use_variant(self, index: int) -> None:
        self._call(next(self._numbers), "use_variant", index)

    def wait_until_ready(self, timeout: float) -> bool:
        return bool(self._call(next(self._numbers), "wait_until_ready", timeout))

    def close(self) -> None:
        self._ended = self._ended or "the engine is closed"
        self._link.close()
        self._reader.join(SILENCE_S)

    def _call(
        self, number: int, method: str, *arguments: Any, deliver: Deliver | None = None
    ) -> Any:
        reply: Future[Any] = Future()
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            self._replies[number] = reply
            if deliver:
                self._receivers[number] = deliver
        self._outbox.put((number, method, arguments))
        return reply.result()  # the reader ends this wait if the driver falls silent

    def _read(self) -> None:
        try:
            while True:
                message = self._link.receive(SILENCE_S)
                if isinstance(message, Notice):
                    log.warning("%s", message.message)
                elif message:
                    self._dispatch(*message)
        except Exception as error:  # whatever ends this thread must end every wait
            with self._lock:
                self._ended = self._ended or f"the driver was stopped or died: {error}"
        self._outbox.put(_END)
        for number, reply in self._replies.items():
            self._receivers.pop(number, None)  # a request is refused or ended, never both
            reply.set_exception(EngineError(self._ended))
        for deliver in list(self._receivers.values()):
            result = Result("error", error=self._ended)
            deliver(FailedDelta("", [], None, "error", result, error=EngineError(self._ended)))

    def _dispatch(self, number: int, value: Any) -> None:
        if isinstance(value, Delta):
            receivers = self._receivers
            if deliver := receivers.pop(number, None) if value.result else receivers.get(number):
                deliver(value)
        elif isinstance(value, Error):
            self._replies.pop(number).set_exception(value)
        else:
            self._replies.pop(number).set_result(value)

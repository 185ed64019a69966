"""The driver's end of its links to clients in other processes. `remote_driver` is the other end."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, assert_never

from dist_specdec.config.request import Request
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.driver.loop import Driver
from dist_specdec.errors import EngineError, Error
from dist_specdec.results import Delta
from dist_specdec.runtime.link import Link, Listener
from dist_specdec.runtime.messages import (
    CancelRequest,
    FromClient,
    GetPlan,
    GetStatus,
    Notice,
    Output,
    Raised,
    Report,
    Returned,
    ReturnValue,
    SelectVariant,
    Submit,
    ToClient,
    UpdateWeights,
)
from dist_specdec.runtime.outbox import SILENCE_S, Outbox
from dist_specdec.runtime.workers import Workers

log = logging.getLogger(__name__)

_CLOSE_S = 2  # the driver's process ends next, so nothing is worth a longer wait
_REPORT_S = 0.5  # between reports, by which clients also know that the driver is not frozen


class DriverServer:
    """Serves a driver at `endpoint` to any number of clients. Ray's driver actor runs one."""

    def __init__(self, host: str) -> None:
        """Open a port. Clients wait at it, and warnings are kept for them, until `serve`."""
        self._listener = Listener(host, SILENCE_S)
        self.endpoint = self._listener.endpoint
        self._sessions: set[_Session] = set()
        self._unheard: list[Notice] | None = []  # until the first client has come
        self._lock = threading.RLock()  # so that no report overtakes a newer one
        self._closed = threading.Event()

    def serve(self, driver: Driver) -> None:
        self._driver = driver
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._report_regularly, daemon=True).start()

    def notify(self, notice: Notice) -> None:
        """Send a warning to every client."""
        with self._lock:
            if self._unheard is not None:
                self._unheard.append(notice)
            for session in self._sessions:
                session.outbox.put(notice)

    def report(self) -> None:
        """Tell every client how the driver is."""
        with self._lock:
            if self._sessions:
                report = _report_of(self._driver)
                for session in self._sessions:
                    session.outbox.put(report)

    def close(self) -> None:
        """Close the driver, and then the links, so that clients still get their last deltas."""
        self._driver.close(_CLOSE_S)
        self._closed.set()
        self._listener.close()
        for session in list(self._sessions):
            session.outbox.close()
            session.outbox.join(_CLOSE_S)

    def _report_regularly(self) -> None:
        while not self._closed.wait(_REPORT_S):
            self.report()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = self._listener.accept()
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: Link[ToClient, FromClient]) -> None:
        session = _Session(self._driver, link)
        with self._lock:
            for notice in self._unheard or ():
                session.outbox.put(notice)
            self._unheard = None
            self._sessions.add(session)
            self.report()
        try:
            session.run()
        finally:
            with self._lock:
                self._sessions.remove(session)


def _report_of(driver: Driver) -> Report:
    status = driver.status()  # first, so that a state of failure never comes without its cause
    failure = None
    try:
        started = driver.wait_until_ready(0)
    except Error as error:
        started = True
        failure = error.with_traceback(None)  # which would grow each time that it is raised
    plan = driver.plan()
    return Report(status, started, failure, plan.edition, plan.options.step_timeout)


class _Session:
    """One client's link, and the requests that it has open."""

    def __init__(self, driver: Driver, link: Link[ToClient, FromClient]) -> None:
        self.outbox: Outbox[ToClient] = Outbox(link)
        self._driver = driver
        self._link = link
        # A submission can take seconds to tokenize or compile, and no other call must wait for
        # that. They keep their order, except that such a slow one is overtaken.
        self._submitters = Workers(width=1)
        self._lock = threading.Lock()
        self._cancels: dict[int, Cancel | None] = {}  # by call id; None while it is submitted
        self._withdrawn: set[int] = set()  # calls that were cancelled while they were submitted

    def run(self) -> None:
        """Handle the client's messages until its link ends, then cancel what it left open."""
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    self._handle(self._link.receive())
        finally:
            for call_id in list(self._cancels):
                self.cancel(call_id)
            self.outbox.close()

    def submit(self, call_id: int, request: Request) -> list[int]:
        """Submit a request to the driver, and return its prompt as token ids."""
        try:
            ticket = self._driver.submit(request, partial(self._deliver, call_id))
        except Exception:
            self._forget(call_id)
            raise
        with self._lock:
            if call_id in self._cancels:  # it may have finished already
                self._cancels[call_id] = ticket
            is_withdrawn = call_id in self._withdrawn
        if is_withdrawn:
            ticket.cancel()
        return ticket.prompt

    def cancel(self, call_id: int) -> None:
        """Cancel a request now, or else as soon as its submission is over."""
        with self._lock:
            cancel = self._cancels.get(call_id)
            if not cancel and call_id in self._cancels:
                self._withdrawn.add(call_id)
        if cancel:
            cancel()

    def _handle(self, message: FromClient) -> None:
        match message:
            case Submit(call_id, request):
                self._cancels[call_id] = None
                task = self._submitters.submit(self._answer, call_id, self.submit, call_id, request)
                task.add_done_callback(partial(self._refuse_if_never_run, call_id))
            case CancelRequest(call_id):
                self.cancel(call_id)
            case GetStatus(call_id):
                self._answer(call_id, self._driver.status)
            case GetPlan(call_id):
                self._answer(call_id, self._driver.plan)
            case SelectVariant(call_id, index):
                self._answer(call_id, self._driver.use_variant, index)
            case UpdateWeights(call_id, target, draft):  # too long for other calls to wait behind
                call = call_id, self._driver.update_weights, target, draft
                threading.Thread(target=self._answer, args=call, daemon=True).start()
            case _:
                assert_never(message)

    def _answer(self, call_id: int, method: Callable[..., ReturnValue], *arguments: Any) -> None:
        """Make a call, and send what it returns or raises. Even a bug fails only this call."""
        try:
            self.outbox.put(Returned(call_id, method(*arguments)))
        except Error as error:
            self.outbox.put(Raised(call_id, error))
        except Exception as error:
            log.debug("A call to %s failed", method.__name__, exc_info=True)
            failure = EngineError(f"{method.__name__} failed in the driver: {error!r}")
            self.outbox.put(Raised(call_id, failure))

    def _deliver(self, call_id: int, delta: Delta) -> None:
        if delta.result:
            self._forget(call_id)
        self.outbox.put(Output(call_id, delta))

    def _refuse_if_never_run(self, call_id: int, task: Future[None]) -> None:
        if isinstance(error := task.exception(), Error):
            self._forget(call_id)
            self.outbox.put(Raised(call_id, error))

    def _forget(self, call_id: int) -> None:
        with self._lock:
            del self._cancels[call_id]
            self._withdrawn.discard(call_id)

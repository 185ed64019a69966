"""A client's end of its link to a driver in another process. `driver_server` is the other end."""

import itertools
import logging
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any, assert_never

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.results import FailedDelta, Result, Status
from dist_specdec.runtime.handshake import ReleaseMismatch
from dist_specdec.runtime.link import Endpoint, Link, dial
from dist_specdec.runtime.messages import (
    Call,
    CancelRequest,
    FromClient,
    GetPlan,
    GetStatus,
    KeepAlive,
    Notice,
    Output,
    Raised,
    Returned,
    SelectVariant,
    Submit,
    ToClient,
    UpdateWeights,
    WaitUntilReady,
)
from dist_specdec.runtime.outbox import SILENCE_S, Outbox

log = logging.getLogger(__name__)


class RemoteDriver:
    """The `DriverApi` that a client of an engine on Ray holds: a proxy for a `DriverServer`.

    Closing it only disconnects, which cancels this client's requests.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        try:
            self._link: Link[FromClient, ToClient] = dial(endpoint, SILENCE_S)
        except ReleaseMismatch as mismatch:
            raise ConfigError(
                f"cannot attach to the engine: {mismatch}; "
                "use the same release, or stop the engine and start it again"
            ) from None
        except ConnectionError as error:
            raise EngineError(f"cannot attach to the driver: {error}") from None
        self._call_ids = itertools.count()
        self._lock = threading.Lock()  # so that no call begins to wait once the link has ended
        self._replies: dict[int, Future[Any]] = {}  # of unanswered calls, by call id
        self._receivers: dict[int, Deliver] = {}  # of open requests, by call id
        self._ended: str | None = None  # why the link is over
        self._outbox: Outbox[FromClient] = Outbox(self._link)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        call_id = next(self._call_ids)
        cancel = partial(self._outbox.put, CancelRequest(call_id))
        try:
            self._call(Submit(call_id, request), deliver)
        except BaseException:
            self._receivers.pop(call_id, None)
            cancel()  # after Ctrl-C, the driver may have taken it
            raise
        return cancel

    def status(self) -> Status:
        return self._call(GetStatus(next(self._call_ids)))

    def plan(self) -> Plan:
        return self._call(GetPlan(next(self._call_ids)))

    def use_variant(self, index: int) -> None:
        self._call(SelectVariant(next(self._call_ids), index))

    def update_weights(self, target: str | None, draft: str | None) -> None:
        self._call(UpdateWeights(next(self._call_ids), target, draft))

    def wait_until_ready(self, timeout: float) -> bool:
        return self._call(WaitUntilReady(next(self._call_ids), timeout))

    def close(self) -> None:
        self._ended = self._ended or "the engine is closed"
        self._link.close()
        self._reader.join(SILENCE_S)

    def _call(self, call: Call, deliver: Deliver | None = None) -> Any:
        """Send a call, and return or raise what the driver did. `deliver` gets its deltas."""
        reply: Future[Any] = Future()
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            self._replies[call.call_id] = reply
            if deliver:
                self._receivers[call.call_id] = deliver
        self._outbox.put(call)
        return reply.result()  # the reader ends this wait if the driver falls silent

    def _read(self) -> None:
        try:
            while True:
                self._handle(self._link.receive(SILENCE_S))
        except Exception as error:  # whatever ends this thread must end every wait
            with self._lock:
                self._ended = self._ended or f"the driver was stopped or died: {error}"
        self._outbox.close()
        self._fail_all(self._ended)

    def _handle(self, message: ToClient) -> None:
        match message:
            case Output(call_id, delta):
                if delta.result:
                    deliver = self._receivers.pop(call_id, None)
                else:
                    deliver = self._receivers.get(call_id)
                if deliver:
                    deliver(delta)
            case Returned(call_id, value):
                self._replies.pop(call_id).set_result(value)
            case Raised(call_id, error):
                self._replies.pop(call_id).set_exception(error)
            case Notice(text):
                log.warning("%s", text)
            case KeepAlive():
                pass
            case _:
                assert_never(message)

    def _fail_all(self, reason: str) -> None:
        """End every unanswered call and every open request with an error."""
        for call_id, reply in self._replies.items():
            self._receivers.pop(call_id, None)  # a request is refused or ended, never both
            reply.set_exception(EngineError(reason))
        for deliver in list(self._receivers.values()):
            last = FailedDelta(
                text="",
                token_ids=[],
                finish_reason="error",
                result=Result("error", error=reason),
                error=EngineError(reason),
            )
            deliver(last)

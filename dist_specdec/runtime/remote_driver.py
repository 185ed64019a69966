"""A client's end of its link to a driver in another process. `driver_server` is the other end."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, assert_never

from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.errors import ConfigError, EngineError, Error
from dist_specdec.results import Delta
from dist_specdec.runtime.handshake import ReleaseMismatch
from dist_specdec.runtime.link import Endpoint, Link, dial
from dist_specdec.runtime.messages import (
    Call,
    CancelRequest,
    FromClient,
    Notice,
    Output,
    Raised,
    Report,
    Returned,
    Submit,
    ToClient,
)
from dist_specdec.runtime.outbox import SILENCE_S, Outbox

log = logging.getLogger(__name__)

MIN_PATIENCE_S = 20  # with a silent driver, however short `step_timeout` is

# Takes a driver's answer to a submission: the prompt's token ids, or why it refused.
Answer = Callable[[list[int] | Error], None]


class DriverLost(EngineError):
    """The link to a driver ended before it had answered a call."""


@dataclass
class _Submission:
    """A request that the driver has yet to refuse or to finish."""

    answer: Answer | None  # until it has been called
    deliver: Deliver
    early: list[Delta] = field(default_factory=list)  # deltas that overtook the answer


class RemoteDriver:
    """One link to one driver's `DriverServer`. A `Replica` dials it, and runs `listen`.

    No call waits for the driver, which may be frozen. Closing the link cancels its requests.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        """Raises `ConnectionError` if the driver is out of reach."""
        try:
            self._link: Link[FromClient, ToClient] = dial(endpoint, SILENCE_S)
        except ReleaseMismatch as mismatch:
            raise ConfigError(
                f"cannot attach to the engine: {mismatch}; "
                "use the same release, or stop the engine and start it again"
            ) from None
        self.heard_at = time.monotonic()
        self._patience: float = SILENCE_S
        self._call_ids = itertools.count()
        self._lock = threading.Lock()  # so that no call begins to wait once the link has ended
        self._replies: dict[int, Future[Any]] = {}  # of unanswered calls, by call id
        self._submissions: dict[int, _Submission] = {}  # likewise
        self._ended = False
        self._outbox: Outbox[FromClient] = Outbox(self._link)

    @property
    def is_overdue(self) -> bool:
        """Whether the driver has been silent for so long that `listen` gives up."""
        return time.monotonic() >= self.heard_at + self._patience

    def submit(self, request: Request, answer: Answer, deliver: Deliver) -> Cancel:
        """Send a request. `answer` is called once, and then `deliver`, unless the link ends."""
        call_id = next(self._call_ids)
        self._submissions[call_id] = _Submission(answer, deliver)
        self._outbox.put(Submit(call_id, request))
        return partial(self._outbox.put, CancelRequest(call_id))

    def call(self, kind: Callable[..., Call], *arguments: Any) -> Future[Any]:
        """Send any other call. The future has the driver's answer, or else `DriverLost`."""
        call = kind(next(self._call_ids), *arguments)
        reply: Future[Any] = Future()
        with self._lock:
            if self._ended:
                reply.set_exception(DriverLost("the driver was lost"))
            else:
                self._replies[call.call_id] = reply
                self._outbox.put(call)
        return reply

    def listen(self, on_report: Callable[[Report], None]) -> None:
        """Handle the driver's messages until the link ends or stays silent, which is raised."""
        try:
            while True:
                message = self._link.receive(self._patience)
                self.heard_at = time.monotonic()
                self._handle(message, on_report)
        finally:
            with self._lock:
                self._ended = True
            self.close()
            self._outbox.close()
            self._submissions.clear()
            for reply in self._replies.values():
                reply.set_exception(DriverLost("the driver was lost"))

    def close(self) -> None:
        self._link.close()

    def _handle(self, message: ToClient, on_report: Callable[[Report], None]) -> None:
        match message:
            case Output(call_id, delta):
                self._deliver(call_id, delta)
            case Returned(call_id, value) if call_id in self._submissions:
                assert isinstance(value, list)
                self._answer(call_id, value)
            case Returned(call_id, value):
                self._replies.pop(call_id).set_result(value)
            case Raised(call_id, error) if call_id in self._submissions:
                self._answer(call_id, error)
                self._submissions.pop(call_id, None)
            case Raised(call_id, error):
                self._replies.pop(call_id).set_exception(error)
            case Report():
                self._patience = min(SILENCE_S, max(message.step_timeout, MIN_PATIENCE_S))
                on_report(message)
            case Notice(text):
                log.warning("%s", text)
            case _:
                assert_never(message)

    def _answer(self, call_id: int, outcome: list[int] | Error) -> None:
        submission = self._submissions[call_id]
        answer, submission.answer = submission.answer, None
        assert answer
        answer(outcome)
        for delta in submission.early:
            self._deliver(call_id, delta)

    def _deliver(self, call_id: int, delta: Delta) -> None:
        submission = self._submissions[call_id]
        if submission.answer:
            submission.early.append(delta)
            return
        if delta.result:
            del self._submissions[call_id]
        submission.deliver(delta)

"""The driver's end of the links to its ranks. `rank_service` is the other end.

Every wait has a deadline, and every failure names the rank at fault.
"""

import contextlib
import logging
import selectors
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, assert_never

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.errors import ConfigError, Error
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import RankInfo
from dist_specdec.runtime.handshake import ReleaseMismatch
from dist_specdec.runtime.link import Endpoint, Link, dial
from dist_specdec.runtime.messages import (
    Crashed,
    FromRank,
    Goodbye,
    Heartbeat,
    Load,
    Notice,
    Ping,
    Ready,
    Refused,
    Staged,
    StageWeights,
    SwitchWeights,
    ToRank,
    UseVariant,
)

log = logging.getLogger(__name__)

POLL_S = 0.2  # how soon a wait notices that the driver is closing
_SILENCE_S = 3  # 15 missed heartbeats
_GRACE_S = 1.5  # for the peers of a lost rank to show life, which tells them apart from it
_MIN_PATIENCE_S = 20  # for a sign of life from a starting rank, however short `step_timeout` is
_LOADING_STALL_S = 1800  # alive but reading nothing, which a download on a new host can be
_DIED = "died or was cut off"

Loaded = TypeVar("Loaded", Ready, Staged)  # how a rank says that a load is over


class LoadCrashed(RankLost):
    """A rank raised an exception while it joined its groups or loaded."""


class LinkedRanks:
    """The driver's `Ranks` when they are other processes, each at the end of a link.

    The Ray and torchrun runtimes subclass it, to say how those processes come and go.
    """

    replaceable = False

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._overdue = f"did not answer within step_timeout ({timeout:g} s)"
        self._patience = max(timeout, _MIN_PATIENCE_S)
        self._progress: Callable[[float], None] = lambda share: None
        self._links: list[Link[ToRank, FromRank]] = []  # by rank
        self._infos: list[RankInfo] = []
        self._selector = selectors.PollSelector()
        self._healthy = False
        self._awaited: dict[int, float] = {}  # since when a rank has owed a sign of life
        self._warned: set[str] = set()  # warnings shown since the start; ranks repeat each other's

    def spawn(self, progress: Callable[[float], None]) -> Sequence[Endpoint]:
        """Start or find the rank processes. Returns where each of them listens, by rank."""
        raise NotImplementedError

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        """Spawn the ranks, dial them, and wait until all have loaded."""
        self._infos = []
        self._progress = progress
        self._warned.clear()
        self._dial_all(self.spawn(progress))
        for rank in range(len(self._links)):
            self._send(rank, Load())
        self._infos = [ready.info for ready in self._await_loading(Ready)]
        self._healthy = True
        return self._infos

    def step(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        """Send the step to every rank, and return rank 0's result once all have answered."""
        for rank in range(len(self._links)):
            self._ask(rank, step)
        meanwhile()
        deadline = time.monotonic() + self._timeout
        results: dict[int, StepResult] = {}
        while True:
            crashes: dict[int, str] = {}
            for rank, message in self._receive(POLL_S):
                match message:
                    case StepResult():
                        results[rank] = message
                    case Crashed(reason):
                        crashes[rank] = reason
                    case Heartbeat() if rank not in results:  # it owes the next one from now
                        self._awaited[rank] = time.monotonic()
            if len(results) == len(self._links):
                return results[0]
            if (overdue := time.monotonic() > deadline) or crashes:
                raise self._blame(set(results), crashes, overdue, in_step=True)
            self._progress(1.0)

    def use_variant(self, index: int) -> None:
        for rank in range(len(self._links)):
            self._send(rank, UseVariant(index))

    def stage_weights(self, served: Plan, updated: Plan) -> Error | None:
        for rank in range(len(self._links)):
            self._ask(rank, StageWeights(served, updated))
        return next((each.refusal for each in self._await_loading(Staged) if each.refusal), None)

    def switch_weights(self, to_staged: bool) -> list[RankInfo]:
        for rank in range(len(self._links)):
            self._ask(rank, SwitchWeights(to_staged))
        self._infos = [ready.info for ready in self._await_loading(Ready, share=1.0)]
        return self._infos

    def restart_on(self, plan: Plan) -> None:
        """Only `replaceable` ranks start again."""

    def check(self) -> None:
        """Ping the ranks between steps, and give up on those that have not answered in time.

        A server that reports a frozen rank gets no request to expose it.
        """
        self._receive(0)
        if frozen := self._quiet_for(self._timeout):
            raise self._lost(frozen, self._overdue)
        for rank in range(len(self._links)):
            if rank not in self._awaited:
                self._ask(rank, Ping())

    def silent(self) -> list[int]:
        return self._quiet_for(_SILENCE_S)

    def drop(self, lost: RankLost) -> None:
        self.stop()

    def stop(self) -> None:
        self._close_links()

    def _close_links(self) -> None:
        """Close the links, with a goodbye unless a rank was lost or the start did not finish."""
        for link in self._links:
            self._selector.unregister(link)
            if self._healthy:
                with contextlib.suppress(ConnectionError):
                    link.send(Goodbye())
            link.close()
        self._links = []
        self._healthy = False
        self._awaited = {}

    def _dial_all(self, endpoints: Sequence[Endpoint]) -> None:
        """Dial every rank, even after a failure, so that none is left waiting for the driver."""
        failures: list[RankLost] = []
        for rank, endpoint in enumerate(endpoints):
            try:
                link = self._dial(rank, endpoint)
            except RankLost as failure:
                failures.append(failure)
                self._progress(0)
            else:
                self._links.append(link)
                self._selector.register(link, selectors.EVENT_READ, rank)
        if failures:
            unreached = [rank for failure in failures for rank in failure.ranks]
            raise RankLost("; ".join(map(str, failures)), unreached)

    def _dial(self, rank: int, endpoint: Endpoint) -> Link[ToRank, FromRank]:
        try:
            return dial(endpoint, self._timeout)
        except ReleaseMismatch as mismatch:  # not a lost rank, since a restart would not help
            raise ConfigError(
                f"cannot use rank {rank} on {endpoint.host}: {mismatch}; "
                "install the same release on every node"
            ) from None
        except ConnectionError as error:
            raise self._lost([rank], f"could not be reached: {error}") from None

    def _ask(self, rank: int, message: ToRank) -> None:
        """Send a message that the rank must answer."""
        self._awaited.setdefault(rank, time.monotonic())
        self._send(rank, message)

    def _send(self, rank: int, message: ToRank) -> None:
        try:
            self._links[rank].send(message)
        except ConnectionError:
            raise self._lost([rank], _DIED) from None

    def _quiet_for(self, seconds: float) -> list[int]:
        """The ranks that have owed a sign of life for longer than this. Any thread may ask."""
        before = time.monotonic() - seconds
        return sorted(rank for rank, since in self._awaited.copy().items() if since < before)

    def _await_loading(self, kind: type[Loaded], share: float = 0.0) -> list[Loaded]:
        """Wait for each rank's answer of this kind, and report their mean progress from `share`.

        A load may take far longer than a step, so only silence or a long stall ends the wait.
        """
        answers: dict[int, Loaded] = {}
        last_progress = time.monotonic()
        last_heard = dict.fromkeys(range(len(self._links)), last_progress)  # those still loading
        shares = [share] * len(self._links)
        while last_heard:
            for rank, message in self._receive(POLL_S):
                last_heard[rank] = time.monotonic()
                if isinstance(message, kind):
                    answers[rank] = message
                    shares[rank] = 1.0
                    del last_heard[rank]
                elif isinstance(message, Crashed):
                    raise self._blame(set(answers), {rank: message.reason}, overdue=False)
                elif isinstance(message, Heartbeat):
                    if self._healthy:  # in an update, a frozen rank counts as `silent`
                        self._awaited[rank] = time.monotonic()
                    if message.loaded != shares[rank]:
                        shares[rank] = message.loaded
                        last_progress = time.monotonic()
            self._progress(sum(shares) / len(shares))
            since = time.monotonic() - self._patience
            if silent := [rank for rank, heard in last_heard.items() if heard < since]:
                raise self._lost(silent, f"fell silent for {self._patience:g} s while loading")
            if time.monotonic() > last_progress + _LOADING_STALL_S:
                raise self._lost(last_heard, f"loaded nothing for {_LOADING_STALL_S} s")
        return [answers[rank] for rank in sorted(answers)]

    def _receive(self, timeout: float) -> list[tuple[int, FromRank]]:
        """Wait for signs of life, and return at most one from each rank, as (rank, message).

        Warnings are logged here, and a dead link or a refusal is raised.
        """
        messages: list[tuple[int, FromRank]] = []
        for key, _ in self._selector.select(timeout):
            rank = key.data
            try:
                message = self._links[rank].receive()
            except ConnectionError:
                raise self._lost([rank], _DIED) from None
            match message:
                case StepResult() | Heartbeat() | Ready() | Staged() | Crashed():
                    messages.append((rank, message))
                    self._awaited.pop(rank, None)
                case Refused(error):
                    raise error
                case Notice(text):
                    if text not in self._warned:
                        self._warned.add(text)
                        log.warning("%s", text)
                case _:
                    assert_never(message)
        return messages

    def _blame(
        self, done: set[int], crashes: dict[int, str], overdue: bool, in_step: bool = False
    ) -> RankLost:
        """Find the rank at fault, after a crash or a missed deadline.

        A lost rank makes its peers stall or crash too, so this listens a little longer, and blames
        a death or a silence first. `done` are the ranks that answered; `crashes` holds reasons.
        """
        late = set(range(len(self._links))) - done
        busy = late - set(crashes)  # those that have neither answered nor crashed
        silent = set(busy)  # those of them that send no heartbeat either
        until = time.monotonic() + _GRACE_S
        while busy and time.monotonic() < until:
            for rank, message in self._receive(POLL_S):
                silent.discard(rank)
                if not isinstance(message, Heartbeat):
                    busy.discard(rank)
        if overdue and (busy or not crashes):
            return self._lost(silent or busy or late, self._overdue)
        rank, reason = next(iter(crashes.items()))
        if silent:
            return self._lost(silent, f"fell silent, and a peer failed: {reason}")
        lost = self._lost([rank], f"failed: {reason}", raised=in_step)
        return lost if in_step else LoadCrashed(str(lost), lost.ranks)

    def _lost(self, ranks: Collection[int], what: str, raised: bool = False) -> RankLost:
        """Mark the engine unhealthy, and make the error that says what these ranks did."""

        def name(rank: int) -> str:
            if not self._infos:
                return f"rank {rank}"
            info = self._infos[rank]
            return f"rank {rank} ({info.role}, pid {info.pid} on {info.host})"

        self._healthy = False
        return RankLost(f"{' and '.join(map(name, sorted(ranks)))} {what}", ranks, raised)

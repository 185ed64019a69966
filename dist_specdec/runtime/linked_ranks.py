"""The driver's end of the links to its ranks: every wait has a deadline and names a culprit."""

import contextlib
import logging
import selectors
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dist_specdec.driver.loop import RankLost
from dist_specdec.errors import Error
from dist_specdec.protocol import Failure, Loading, Notice, Step, StepResult, UseVariant
from dist_specdec.results import RankInfo
from dist_specdec.runtime.link import Endpoint, Link, dial

log = logging.getLogger(__name__)

POLL_S = 0.2
PING = "ping"  # an idle rank answers it with a heartbeat
_SILENCE_S = 3  # 15 missed heartbeats
_GRACE_S = 1.5  # for the peers of a lost rank to show life, which tells them apart from it
_MIN_PATIENCE_S = 20
_LOADING_STALL_S = 1800  # alive but reading nothing, which a download on a new host can be


class LinkedRanks:
    """Subclasses say how rank processes come and go."""

    replaceable = False

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._overdue = f"did not answer within step_timeout ({timeout:g} s)"
        self._patience = max(timeout, _MIN_PATIENCE_S)  # for a sign of life from a starting rank
        self._progress: Callable[[float], None] = lambda share: None
        self._links: list[Link] = []
        self._infos: list[RankInfo] = []
        self._selector = selectors.PollSelector()
        self._healthy = False
        self._awaited: dict[int, float] = {}  # since when a rank has owed a sign of life
        self._said: set[str] = set()  # warnings shown since the start; ranks repeat each other's

    def spawn(self, progress: Callable[[float], None]) -> Sequence[Endpoint]:
        raise NotImplementedError

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        self._infos, self._progress = [], progress
        self._said.clear()
        for rank, endpoint in enumerate(self.spawn(progress)):
            try:
                self._links.append(dial(endpoint, self._timeout))
            except ConnectionError as error:
                raise self._lost([rank], f"could not be reached: {error}") from None
            self._selector.register(self._links[-1], selectors.EVENT_READ, rank)
        self._infos, self._healthy = self._await_loading(), True
        return self._infos

    def step(self, step: Step) -> StepResult:
        deadline = time.monotonic() + self._timeout
        for rank in range(len(self._links)):
            self._send(rank, step)
        results: dict[int, StepResult] = {}
        while True:
            messages = self._receive(POLL_S)
            failures = {rank: m for rank, m in messages if isinstance(m, Failure)}
            results |= {rank: m for rank, m in messages if isinstance(m, StepResult)}
            if len(results) == len(self._links):
                return results[0]
            if (overdue := time.monotonic() > deadline) or failures:
                raise self._blame(set(results), failures, overdue)
            for rank, _ in messages:
                if rank not in results:
                    self._awaited[rank] = time.monotonic()
            self._progress(1.0)

    def use_variant(self, index: int) -> None:
        for rank, link in enumerate(self._links):
            try:
                link.send(UseVariant(index))
            except ConnectionError:
                raise self._lost([rank], "died or was cut off") from None

    def check(self) -> None:
        """Between steps. A server that reports a frozen rank gets no request to expose it."""
        self._receive(0)
        if frozen := self._quiet_for(self._timeout):
            raise self._lost(frozen, self._overdue)
        for rank in range(len(self._links)):
            if rank not in self._awaited:
                self._send(rank, PING)

    def silent(self) -> list[int]:
        return self._quiet_for(_SILENCE_S)

    def stop(self) -> None:
        for link in self._links:
            self._selector.unregister(link)
            if self._healthy:
                with contextlib.suppress(ConnectionError):
                    link.send(None)
            link.close()
        self._links, self._healthy, self._awaited = [], False, {}

    def _send(self, rank: int, message: Step | str) -> None:
        self._awaited.setdefault(rank, time.monotonic())
        try:
            self._links[rank].send(message)
        except ConnectionError:
            raise self._lost([rank], "died or was cut off") from None

    def _quiet_for(self, seconds: float) -> list[int]:
        before = time.monotonic() - seconds
        return sorted(rank for rank, since in self._awaited.copy().items() if since < before)

    def _await_loading(self) -> list[RankInfo]:
        infos: dict[int, RankInfo] = {}
        moved = time.monotonic()
        heard = dict.fromkeys(range(len(self._links)), moved)  # those still loading
        shares = [0.0] * len(self._links)
        while heard:
            for rank, message in self._receive(POLL_S):
                heard[rank] = time.monotonic()
                if isinstance(message, Failure):
                    raise self._blame(set(infos), {rank: message}, overdue=False)
                if not isinstance(message, Loading):
                    infos[rank], shares[rank] = message, 1.0
                    del heard[rank]
                elif message.share > shares[rank]:
                    shares[rank], moved = message.share, time.monotonic()
            self._progress(sum(shares) / len(shares))
            since = time.monotonic() - self._patience
            if silent := [rank for rank, at in heard.items() if at < since]:
                raise self._lost(silent, f"fell silent for {self._patience:g} s while loading")
            if time.monotonic() > moved + _LOADING_STALL_S:
                raise self._lost(heard, f"loaded nothing for {_LOADING_STALL_S} s")
        return [infos[rank] for rank in sorted(infos)]

    def _receive(self, timeout: float) -> list[tuple[int, Any]]:
        messages = []
        for key, _ in self._selector.select(timeout):
            try:
                message = self._links[key.data].receive()
            except ConnectionError:
                raise self._lost([key.data], "died or was cut off") from None
            if isinstance(message, Error):  # the user's to mend; a restart would not help
                raise message
            if not isinstance(message, Notice):
                messages.append((key.data, message))
                self._awaited.pop(key.data, None)
            elif message.message not in self._said:
                self._said.add(message.message)
                log.warning("%s", message.message)
        return messages

    def _blame(self, done: set[int], failures: dict[int, Failure], overdue: bool) -> RankLost:
        """A lost rank makes its peers fail too, so look for a death or a silence first."""
        late = set(range(len(self._links))) - done
        silent, busy = late - set(failures), late - set(failures)
        until = time.monotonic() + _GRACE_S
        while busy and time.monotonic() < until:
            for rank, message in self._receive(POLL_S):
                silent.discard(rank)
                if not isinstance(message, Loading):
                    busy.discard(rank)
        if overdue and (busy or not failures):
            return self._lost(silent or busy or late, self._overdue)
        rank, failure = next(iter(failures.items()))
        if silent:
            return self._lost(silent, f"fell silent, and a peer failed: {failure.message}")
        return self._lost([rank], f"failed: {failure.message}")

    def _lost(self, ranks: Iterable[int], what: str) -> RankLost:
        def name(rank: int) -> str:
            if not self._infos:
                return f"rank {rank}"
            info = self._infos[rank]
            return f"rank {rank} ({info.role}, pid {info.pid} on {info.host})"

        self._healthy = False
        return RankLost(f"{' and '.join(map(name, sorted(ranks)))} {what}")

"""The driver's end of the links to its ranks: every wait has a deadline and names a culprit."""

import contextlib
import logging
import selectors
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dist_specdec.driver.loop import RankLost
from dist_specdec.errors import Error
from dist_specdec.protocol import Failure, Loading, Notice, Step, StepResult
from dist_specdec.results import RankInfo
from dist_specdec.runtime.link import Endpoint, Link, dial

log = logging.getLogger(__name__)

_GRACE_S = 1.0  # for the peers of a lost rank to report, which tells them apart from it
_MIN_LOADING_SILENCE_S = 15
_LOADING_STALL_S = 1800  # alive but reading nothing, which a download on a new host can be


class LinkedRanks:
    """Subclasses say how rank processes come and go."""

    replaceable = False

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._links: list[Link] = []
        self._infos: list[RankInfo] = []
        self._selector = selectors.PollSelector()
        self._healthy = False

    def spawn(self, progress: Callable[[float], None]) -> Sequence[Endpoint]:
        raise NotImplementedError

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        self._infos = []
        for rank, endpoint in enumerate(self.spawn(progress)):
            try:
                self._links.append(dial(endpoint, self._timeout))
            except ConnectionError as error:
                raise self._lost([rank], f"could not be reached: {error}") from None
            self._selector.register(self._links[-1], selectors.EVENT_READ, rank)
        self._infos, self._healthy = self._await_loading(progress), True
        return self._infos

    def step(self, step: Step) -> StepResult:
        began = time.monotonic()
        for rank, link in enumerate(self._links):
            try:
                link.send(step)
            except ConnectionError:
                raise self._lost([rank], "died") from None
        results: dict[int, StepResult] = {}
        while len(results) < len(self._links):
            messages = self._receive(began + self._timeout - time.monotonic())
            failures = {rank: m for rank, m in messages if isinstance(m, Failure)}
            results |= {rank: m for rank, m in messages if rank not in failures}
            overdue = time.monotonic() > began + self._timeout
            if failures or (overdue and len(results) < len(self._links)):
                raise self._blame(set(results), failures, overdue)
        return results[0]

    def check(self) -> None:
        self._receive(0)

    def stop(self) -> None:
        for link in self._links:
            self._selector.unregister(link)
            if self._healthy:
                with contextlib.suppress(ConnectionError):
                    link.send(None)
            link.close()
        self._links, self._healthy = [], False

    def _await_loading(self, progress: Callable[[float], None]) -> list[RankInfo]:
        silence = max(self._timeout, _MIN_LOADING_SILENCE_S)
        infos: dict[int, RankInfo] = {}
        moved = time.monotonic()
        heard = dict.fromkeys(range(len(self._links)), moved)  # those still loading
        shares = [0.0] * len(self._links)
        while heard:
            for rank, message in self._receive(_GRACE_S):
                heard[rank] = time.monotonic()
                if isinstance(message, Failure):
                    raise self._blame(set(infos), {rank: message}, overdue=False)
                if not isinstance(message, Loading):
                    infos[rank], shares[rank] = message, 1.0
                    del heard[rank]
                elif message.share > shares[rank]:
                    shares[rank], moved = message.share, time.monotonic()
            progress(sum(shares) / len(shares))
            if silent := [rank for rank, at in heard.items() if time.monotonic() > at + silence]:
                raise self._lost(silent, f"fell silent for {silence:g} s while loading")
            if time.monotonic() > moved + _LOADING_STALL_S:
                raise self._lost(heard, f"loaded nothing for {_LOADING_STALL_S} s")
        return [infos[rank] for rank in sorted(infos)]

    def _receive(self, timeout: float) -> list[tuple[int, Any]]:
        messages = []
        for key, _ in self._selector.select(timeout):
            try:
                message = self._links[key.data].receive()
            except ConnectionError:
                raise self._lost([key.data], "died") from None
            if isinstance(message, Error):  # the user's to mend; a restart would not help
                raise message
            if not isinstance(message, Notice):
                messages.append((key.data, message))
            elif key.data == 0:
                log.warning("%s", message.message)
        return messages

    def _blame(self, done: set[int], failures: dict[int, Failure], overdue: bool) -> RankLost:
        """A lost rank makes its peers fail too, so look for a death or a silence first."""
        silent = set(range(len(self._links))) - done - set(failures)
        until = time.monotonic() + _GRACE_S
        while silent and time.monotonic() < until:
            silent -= {rank for rank, _ in self._receive(until - time.monotonic())}
        if failures and not (overdue and silent):
            rank, failure = next(iter(failures.items()))
            return self._lost([rank], f"failed: {failure.message}")
        late = silent or set(range(len(self._links))) - done
        return self._lost(late, f"did not answer within step_timeout ({self._timeout:g} s)")

    def _lost(self, ranks: Iterable[int], what: str) -> RankLost:
        def name(rank: int) -> str:
            if not self._infos:
                return f"rank {rank}"
            info = self._infos[rank]
            return f"rank {rank} ({info.role}, pid {info.pid} on {info.host})"

        self._healthy = False
        return RankLost(f"{' and '.join(map(name, sorted(ranks)))} {what}")

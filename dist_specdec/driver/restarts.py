"""Counting a replica's restarts against `max_restarts`."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from dist_specdec.errors import EngineError

log = logging.getLogger(__name__)

EARN_BACK_S = 600  # of health, for each restart that counts no longer


@dataclass
class Restarts:
    """A replica's restarts so far, over all of its drivers. It holds no time, as clocks differ."""

    total: int = 0
    was_ready: bool = False  # its first start is over
    spent: int = 0  # those that still count against `max_restarts`


class RestartBudget:
    """The restarts that a replica has left. Only the driver's thread changes it.

    Every loss is charged. It is taken off again after a long healthy stretch, or once `blame.py`
    has put it down to a request. `save` leaves the count to a driver that replaces this one.
    """

    def __init__(
        self, max_restarts: int, restarts: Restarts, save: Callable[[Restarts], None]
    ) -> None:
        self.max_restarts = max_restarts
        self.restarts = restarts
        self._save = save
        self._saved: Restarts | None = None
        self._stretch_began = time.monotonic()

    @property
    def retry_after_s(self) -> float:
        """When a failed replica allows its next driver one more try.

        Its actor makes way for a successor after `EARN_BACK_S`, and this must come first.
        """
        return EARN_BACK_S / 2

    def charge(self) -> None:
        self.restarts.spent += 1

    def refund(self, count: int) -> None:
        self.restarts.spent = max(0, self.restarts.spent - count)

    def permit_restart(self, cause: str, excused: int = 0) -> None:
        """Count a restart for the loss that was just charged, or raise if none is left.

        `excused` of the charged losses do not count while a request is suspected of them.
        """
        counted = self.restarts.spent - excused
        if counted > self.max_restarts:
            self.restarts.spent = self.max_restarts
            raise EngineError(f"{cause}; max_restarts ({self.max_restarts}) is used up")
        self.restarts.total += 1
        aside = f", and {excused} to find out whether a request is the cause" if excused else ""
        log.warning("%s; restart %d of %d%s", cause, max(0, counted), self.max_restarts, aside)

    def allow_one_more(self) -> None:
        """Leave a failed replica's next driver at least the restart that it counts as itself."""
        self.restarts.spent = min(self.restarts.spent, self.max_restarts - 1)
        self.save()

    def note_ready(self) -> None:
        """The ranks have loaded, so a healthy stretch begins."""
        self.restarts.was_ready = True
        self._stretch_began = time.monotonic()

    def note_health(self) -> None:
        """The ranks have just answered. A stretch that is long enough earns a restart back."""
        if (now := time.monotonic()) - self._stretch_began >= EARN_BACK_S:
            self._stretch_began = now
            self.refund(1)

    def save(self, excused: int = 0) -> None:
        """Write the count to the ledger if it has changed. A driver may be killed at any time.

        Its successor has no suspects and could never refund the `excused`, so they are left out.
        """
        counted = replace(self.restarts)
        if excused:
            counted.spent = max(0, counted.spent - excused)
        if counted != self._saved:
            self._saved = counted
            self._save(counted)

"""Changing an engine's weights between requests: the driver's part of `update_weights`.

1. The caller's thread checks the new checkpoints (`planning/updating.py`). Requests run on.
2. Requests that arrive from then on are held apart from the scheduler, which therefore runs dry.
3. Every rank reads the new weights, and all switch to them only if none has refused.
4. The held requests go to the scheduler. So no request can meet both sets of weights.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dist_specdec.checkpoint.tensor_file import check_not_saved_over
from dist_specdec.config.plan import Plan
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.interfaces import RankLost, Ranks
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, EngineError, Error
from dist_specdec.results import RankInfo

log = logging.getLogger(__name__)


@dataclass
class WeightUpdate:
    """One update, from step 2 on. Only the driver's thread calls its methods."""

    plan: Plan  # with the new checkpoints
    variant: Variant
    ranks: Ranks
    follows: bool  # another replica has loaded them, and left the checksums to compare with
    held: deque[Generation] = field(default_factory=deque)
    loading: bool = False  # the ranks are at it now
    decided: bool = False  # the new weights are the engine's, or else `error` says why not
    error: Error | None = None
    over: threading.Event = field(default_factory=threading.Event)  # its caller waits for this

    def load(self) -> list[RankInfo]:
        """Move the idle ranks to the new weights: all of them or, if one refuses, none.

        Returns what they then say of themselves, or raises `RankLost` if they cannot serve. The
        update is then not tried again, since it may be what killed the rank.
        """
        self.decided = self.loading = True
        try:
            self.error = self._stage()
            infos = self.ranks.switch_weights(to_staged=self.error is None)
        except Error as error:
            cause = f"{self.error}; and while going back, {error}" if self.error else error
            self.error = EngineError(f"the weights were not updated: {cause}")
            at_fault = error.ranks if isinstance(error, RankLost) else ()
            raise RankLost(f"in an update of the weights, {cause}", at_fault) from None
        finally:
            self.loading = False
        if self.error:
            self.variant.scheduler.forget_ranks()  # they have emptied their caches all the same
        else:
            self._adopt()
        return infos

    def unproven_tensors(self) -> set[StoredTensor]:
        """The new target's tensors that no ranks have read before. Ask before they are adopted."""
        if self.follows:
            return set()
        return {*self.plan.target.tensors.values()} - {*self.variant.plan.target.tensors.values()}

    def abandon_old_weights(self, cause: CheckpointError) -> None:
        """Turn a restart to the new weights, since the old ones' files have been saved over.

        Requests that began under the old target cannot go on, and end in an error.
        """
        log.warning("%s; restarting on the new weights", cause)
        if self.plan.target.tensors != self.variant.plan.target.tensors:
            self.variant.fail_requests(f"a rank was lost, and the old weights are gone: {cause}")
        self._adopt()
        self.decided = True
        self.error = None

    def _stage(self) -> Error | None:
        """Have the ranks read the new weights. Returns any reason not to switch to them."""
        if refusal := self.ranks.stage_weights(self.variant.plan, self.plan):
            return refusal
        try:
            check_not_saved_over(self.unproven_tensors())
        except CheckpointError as error:
            return error
        return None

    def _adopt(self) -> None:
        self.variant.adopt_weights(self.plan)
        self.ranks.restart_on(self.plan)


class Updates:
    """A driver's updates, which take turns, and the door through which requests reach a scheduler.

    Callers' threads use `turn` and set `last`. All else is for the driver's thread.
    """

    def __init__(self) -> None:
        self.current: WeightUpdate | None = None  # the one that new requests wait for
        self.last: WeightUpdate | None = None  # which may still be in the driver's inbox
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until earlier updates are over, since each is planned on the last one's outcome."""
        with self._lock:
            if self.last:  # it goes on even if its caller was interrupted
                self.last.over.wait()
            yield

    def begin(self, update: WeightUpdate) -> None:
        self.current = update

    def end(self, update: WeightUpdate) -> None:
        """Let the held requests run, and the caller return or raise."""
        self.current = None
        update.variant.scheduler.waiting.extend(update.held)
        update.over.set()

    def enqueue(self, scheduler: Scheduler, generation: Generation) -> None:
        (self.current.held if self.current else scheduler.waiting).append(generation)

    def cancel(self, scheduler: Scheduler, generation: Generation) -> None:
        if self.current and generation in self.current.held:
            self.current.held.remove(generation)
            generation.finish("cancelled")
        else:
            scheduler.end(generation, "cancelled")

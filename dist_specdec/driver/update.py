"""Changing an engine's weights between requests: the driver's part of `update_weights`.

1. The caller's thread checks the new checkpoints (`planning/updating.py`). Requests run on.
2. Requests that arrive from then on are held apart from the scheduler, which therefore runs dry.
3. Every rank reads the new weights, and all switch to them only if none has refused.
4. The held requests go to the scheduler. So no request can meet both sets of weights.
"""

import logging
import threading
from collections import deque
from dataclasses import dataclass, field

from dist_specdec.config.plan import Plan
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.interfaces import RankLost, Ranks
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, EngineError, Error

log = logging.getLogger(__name__)


@dataclass
class WeightUpdate:
    """One update, from step 2 on. Only the driver's thread calls its methods."""

    plan: Plan  # with the new checkpoints
    variant: Variant
    ranks: Ranks
    held: deque[Generation] = field(default_factory=deque)
    loading: bool = False  # the ranks are at it now
    decided: bool = False  # the new weights are the engine's, or else `error` says why not
    error: Error | None = None
    over: threading.Event = field(default_factory=threading.Event)  # its caller waits for this

    def load(self) -> None:
        """Move the idle ranks to the new weights: all of them or, if one refuses, none.

        Raises `RankLost` if that leaves them unable to serve. The update is then not tried again,
        since it may be what killed the rank.
        """
        self.decided = self.loading = True
        try:
            self.error = self.ranks.stage_weights(self.variant.plan, self.plan)
            self.ranks.switch_weights(to_staged=self.error is None)
        except Error as error:
            cause = f"{self.error}; and while going back, {error}" if self.error else error
            self.error = EngineError(f"the weights were not updated: {cause}")
            raise RankLost(f"in an update of the weights, {cause}") from None
        finally:
            self.loading = False
        if self.error:
            self.variant.scheduler.forget_ranks()  # they have emptied their caches all the same
        else:
            self._adopt()

    def abandon_old_weights(self, cause: CheckpointError) -> None:
        """Turn a restart to the new weights, since the old ones' files have been saved over.

        Requests that began under the old target cannot go on, and end in an error.
        """
        log.warning("%s; restarting on the new weights", cause)
        if self.plan.target is not self.variant.plan.target:
            self.variant.fail_requests(f"a rank was lost, and the old weights are gone: {cause}")
        self._adopt()
        self.decided = True
        self.error = None

    def end(self) -> None:
        """Let the held requests run, and the caller return or raise."""
        self.variant.scheduler.waiting.extend(self.held)
        self.over.set()

    def _adopt(self) -> None:
        self.variant.adopt_weights(self.plan)
        self.ranks.restart_on(self.plan)

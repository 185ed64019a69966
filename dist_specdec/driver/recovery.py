"""What a driver does about a loss: it counts it, looks for a request to blame, and starts again."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from dist_specdec.checkpoint.tensor_file import check_not_saved_over
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.driver.blame import Inquiry
from dist_specdec.driver.crashers import Crasher, recent
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.identity import (
    IdentityCheck,
    check_can_copy_experts,
    drafters_disagreement,
)
from dist_specdec.driver.interfaces import RankLost, Ranks
from dist_specdec.driver.isolation import Isolation
from dist_specdec.driver.ledger import Ledger
from dist_specdec.driver.restarts import RestartBudget, Restarts
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, RequestError
from dist_specdec.results import RankInfo

log = logging.getLogger(__name__)


class Recovery:
    """The `Driver`'s rules for replacing ranks, and for having replaced another driver.

    A restart is allowed while the `budget` lasts, and its ranks serve only if they prove that they
    compute as before. The driver takes its steps from `isolation`.
    """

    def __init__(self, ranks: Ranks, ledger: Ledger, max_restarts: int) -> None:
        self._ranks = ranks
        self._ledger = ledger
        inherited = ledger.inherited_restarts()
        self._replaces_a_driver = inherited is not None
        self.budget = RestartBudget(max_restarts, inherited or Restarts(), ledger.save_restarts)
        self._identity = IdentityCheck(ledger)
        self.inquiry = Inquiry(self.budget)
        self.isolation = Isolation(self.inquiry)
        # Other threads read this, so it is replaced and not changed.
        self._refused: list[Crasher] = []

    def take_over(self, variant: Variant) -> None:
        """Begin as a replica's driver, or raise if this one replaces another and may not."""
        try:
            if self._replaces_a_driver:
                self.budget.charge()
                self.budget.permit_restart("the driver was lost")
        finally:
            self.budget.save()
        if self.budget.restarts.was_ready:
            self._identity.check_driver(variant)

    def save_restarts(self) -> None:
        """Leave the restarts that count to a driver that may replace this one."""
        self.budget.save(self.inquiry.excused)

    def start_ranks(
        self, variant: Variant, progress: Callable[[float], None], unproven: Iterable[StoredTensor]
    ) -> list[RankInfo]:
        """Start whichever ranks are missing, and return them all once they are fit to serve.

        No ranks have read the `unproven` tensors before, so no checksum vouches for their files.
        """
        infos = self._ranks.start(progress)
        if self._ranks.replaceable and (problem := drafters_disagreement(variant.plan, infos)):
            log.warning("%s; loading all ranks again", problem)
            self._ranks.stop()
            infos = self._ranks.start(progress)
        check_not_saved_over(unproven)
        self.check_ranks(variant, infos)
        return infos

    def check_ranks(self, variant: Variant, infos: Sequence[RankInfo]) -> None:
        """Raise unless ranks that have just loaded match each other and their predecessors."""
        if problem := drafters_disagreement(variant.plan, infos):
            raise CheckpointError(f"{problem}; give every host the same files")
        if self._ranks.replaceable:  # or else they have neither successors nor replicas
            self._identity.check_ranks(variant, infos)
        check_can_copy_experts(variant.plan, infos)

    def note_loss(self, variant: Variant, lost: RankLost) -> None:
        """Fail any request that is proven to be the cause, or raise if no restart is allowed."""
        if not self._ranks.replaceable:
            raise lost
        self.budget.charge()
        convicted = self._ledger.crashers()  # by any driver of this engine
        is_known = partial(_is_convicted, convicted, variant)
        guilty: Collection[Generation] = ()
        if attempt := self.isolation.note_loss(variant.scheduler):
            known = list(filter(is_known, attempt.places))
            guilty = self.inquiry.judge(attempt, lost.raised, known)
        self.inquiry.refund_departed(is_known)
        self.budget.permit_restart(str(lost), self.inquiry.excused)
        if guilty:
            self._convict(variant, guilty, lost)

    def refuse_crasher(self, variant: Variant, generation: Generation) -> None:
        """Raise a `RequestError` for a request that has lately crashed a rank. Any thread may."""
        if _is_convicted(self._refused, variant, generation):
            raise RequestError("this request crashed a rank when it was last sent, and is refused")

    def _convict(self, variant: Variant, guilty: Collection[Generation], lost: RankLost) -> None:
        """Fail these requests, and any copies of them that are open."""
        for generation in guilty:
            crasher = Crasher.of(generation, variant.plan.edition)
            self._refused = [*recent(self._refused), crasher]
            self._ledger.add_crasher(crasher)
        for generation in variant.scheduler.requests:
            if generation in guilty or _is_convicted(self._refused, variant, generation):
                length = len(generation.tokens)
                log.warning("A request crashes a rank at %d tokens, and fails alone", length)
                error = RequestError(f"this request crashes a rank each time that it runs: {lost}")
                variant.scheduler.end(generation, "error", error)


def _is_convicted(convicted: Iterable[Crasher], variant: Variant, generation: Generation) -> bool:
    standing = recent(convicted)
    return bool(standing) and Crasher.of(generation, variant.plan.edition).is_among(standing)

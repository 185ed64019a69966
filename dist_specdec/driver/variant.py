"""A plan as the driver runs it: with its tokenizer and its scheduler."""

from collections.abc import Sequence

from dist_specdec.config.plan import Plan
from dist_specdec.driver.deadline import tokens_per_step
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.errors import EngineError
from dist_specdec.planning.fingerprint import fingerprint
from dist_specdec.planning.memory import as_settled
from dist_specdec.results import RankInfo
from dist_specdec.text.prompts import PromptEncoder


class Variant:
    """What the driver keeps for one of `Plan.variants`. An engine that serves has only one."""

    def __init__(self, index: int, plan: Plan) -> None:
        self.index = index
        self.plan = plan
        self.encoder = PromptEncoder(plan)
        self.scheduler = Scheduler(plan)
        self.fingerprint = ""  # until the ranks have said which kernels they run
        self._ranks: Sequence[RankInfo] = ()

    def fit_to(self, ranks: Sequence[RankInfo]) -> None:
        """Adopt the KV pools that these ranks settled on, and size steps for their speed."""
        if (settled := as_settled(self.plan, ranks[0].kv_cache_memory)) is not self.plan:
            self.plan = settled
            self.encoder = PromptEncoder(settled)
            self.scheduler.forget_ranks(settled)
        self.scheduler.tokens_per_step = tokens_per_step(self.plan, ranks)
        self.scheduler.stop_within_rounds(ranks[0].device == "cpu")
        self._ranks = ranks
        self.fingerprint = fingerprint(self.plan, ranks)

    def adopt_weights(self, updated: Plan) -> None:
        """Take another plan's weights for this one's, and forget the prefix cache."""
        self.plan = self.plan.with_weights_of(updated)
        self.scheduler.forget_ranks(self.plan)
        self.fingerprint = fingerprint(self.plan, self._ranks)

    def fail_requests(self, reason: str) -> None:
        """End the scheduler's requests with an `EngineError`."""
        running = [sequence.generation for sequence in self.scheduler.running]
        for generation in [*running, *self.scheduler.waiting]:
            self.scheduler.end(generation, "error", EngineError(reason))

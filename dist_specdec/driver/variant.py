"""A plan as the driver runs it: with its tokenizer and its scheduler."""

from collections.abc import Sequence

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.deadline import tokens_per_step
from dist_specdec.driver.generation import Deliver, Generation, Postpone
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.errors import EngineError, RequestError
from dist_specdec.planning.fingerprint import fingerprint
from dist_specdec.planning.memory import as_settled
from dist_specdec.results import RankInfo
from dist_specdec.text.grammar import Grammars
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.stream import TextStream, special_ids


class Variant:
    """What the driver keeps for one of `Plan.variants`. An engine that serves has only one."""

    def __init__(self, index: int, plan: Plan) -> None:
        self.index = index
        self.plan = plan
        self.encoder = PromptEncoder(plan)
        self.scheduler = Scheduler(plan)
        self.fingerprint = ""  # until the ranks have said which kernels they run
        self._special = special_ids(self.encoder.tokenizer)
        self._grammars = Grammars(self.encoder.tokenizer, plan.target)

    def make_generation(self, request: Request, deliver: Deliver, postpone: Postpone) -> Generation:
        """Tokenize and check a request, or raise a `RequestError`. Any thread may."""
        encoder = self.encoder
        plan = self.plan
        text = TextStream(
            encoder.tokenizer, self._special, request.params.stop, request.kept_tokens
        )
        prompt = request.progress.prompt if request.progress else encoder.encode(request)
        if request.params.tree and plan.why_no_trees:
            raise RequestError(f"tree cannot be used: {plan.why_no_trees}")
        grammar = self._grammars.for_request(request, prompt)
        start = encoder.framing.start(request.params)
        return Generation(request, prompt, plan, text, deliver, grammar, start, postpone)

    def fit_to(self, ranks: Sequence[RankInfo]) -> None:
        """Adopt the KV pools that these ranks settled on, and size steps for their speed."""
        if (settled := as_settled(self.plan, ranks[0].kv_cache_memory)) is not self.plan:
            self.plan = settled
            self.encoder = PromptEncoder(settled)
            self.scheduler.forget_ranks(settled)
        self.scheduler.tokens_per_step = tokens_per_step(self.plan, ranks)
        self.scheduler.stop_within_rounds(ranks[0].device == "cpu")
        self.fingerprint = fingerprint(self.plan, ranks)

    def adopt_weights(self, updated: Plan) -> None:
        """Take another plan's weights for this one's, and forget the prefix cache.

        `fit_to` follows, once the ranks have said what they loaded.
        """
        self.plan = self.plan.with_weights_of(updated)
        self.scheduler.forget_ranks(self.plan)

    def fail_requests(self, reason: str) -> None:
        """End the scheduler's requests with an `EngineError`."""
        for generation in self.scheduler.requests:
            self.scheduler.end(generation, "error", EngineError(reason))

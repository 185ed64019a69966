"""One request's output: acceptance, stop rules, statistics and deltas."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.errors import Error
from dist_specdec.protocol import Outcome, Sampling, StepResult
from dist_specdec.results import Delta, FailedDelta, FinishReason, Logprob, Result, Stats
from dist_specdec.text.grammar import Grammar
from dist_specdec.text.stream import TextStream

Deliver = Callable[[Delta], None]
_COLDEST = 1e-5  # below this, dividing by the temperature is greedy or overflows


def count_accepted(outcome: Outcome) -> int:
    """A draft is accepted if it and all before it are the target's own tokens."""
    pairs = enumerate(zip(outcome.drafts, outcome.tokens, strict=False))
    return next((depth for depth, (draft, token) in pairs if draft != token), len(outcome.drafts))


class Generation:
    def __init__(
        self,
        request: Request,
        prompt: list[int],
        plan: Plan,
        text: TextStream,
        deliver: Deliver,
        grammar: Grammar | None = None,
        start: list[int] | None = None,
    ) -> None:
        """With a `start` for the decoder, the `prompt` is the encoder's source."""
        self.source, prompt = (prompt, start) if start else ([], prompt)
        self.guess = request.guess
        self.grammar = grammar
        self._error: Error | None = None
        params = self._params = request.params
        self._streams, self._text, self._deliver = request.streams, text, deliver
        self.tokens, self.prompt_len = list(prompt), len(prompt)
        self.limit = min(plan.max_seq_len, len(prompt) + params.max_tokens)
        self.chain = plan.options.chain if params.chain is None else params.chain
        self._stop_ids = {
            *params.stop_token_ids,
            *(() if params.ignore_eos else plan.target.stop_ids),
        }
        self.sampling = Sampling(
            seed=secrets.randbits(53) if params.seed is None else params.seed,  # exact in JSON
            temperature=params.temperature if params.temperature >= _COLDEST else 0,
            top_k=max(0, params.top_k),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            banned=tuple(self._stop_ids),
            banned_until=len(prompt) + params.min_tokens,
            logprobs=params.logprobs,
            forced_tokens=request.forced_tokens,
        )
        self.stats = Stats()
        self.finished = False
        self._logprobs: list[Logprob] = []
        self._pieces: list[str] = []
        self._trace: list[dict[str, Any]] = []
        self._delivered = 0
        self._round_tokens = 0
        self._first_count = 1  # tokens from the first pass, which may have verified a guess
        self._arrived = self._first_token = self._last_token = time.perf_counter()

    def count_round(self, outcome: Outcome, accepted: int, result: StepResult, wall: float) -> None:
        stats = self.stats
        stats.rounds += 1
        for counts in (stats.reached, stats.accepted):
            counts += [0] * (len(outcome.drafts) - len(counts))
        for depth in range(min(accepted + 1, len(outcome.drafts))):
            stats.reached[depth] += 1
            stats.accepted[depth] += depth < accepted
        stats.draft_s += result.draft_s - result.draft_collectives_s
        stats.verify_s += result.verify_s - result.verify_collectives_s
        stats.collectives_s += result.draft_collectives_s + result.verify_collectives_s
        stats.driver_s += wall - result.draft_s - result.verify_s
        if self._params.trace:
            self._trace.append({"proposed": outcome.drafts, "accepted": accepted})
            if outcome.scores:
                self._trace[-1] |= {"position": len(self.tokens), "scores": outcome.scores}

    def emit(self, outcome: Outcome, accepted: int, in_round: bool) -> FinishReason | None:
        """Take the target's tokens one at a time, up to the first that ends the request."""
        self._last_token = time.perf_counter()
        if len(self.tokens) == self.prompt_len:
            self._first_token, self._first_count = self._last_token, accepted + 1
        for depth, token in enumerate(outcome.tokens[: accepted + 1]):
            self.tokens.append(token)
            self._round_tokens += in_round
            if outcome.logprobs:
                self._logprobs.append(outcome.logprobs[depth])
            may_stop = len(self.tokens) >= self.sampling.banned_until
            if token in self._stop_ids or self._text.push(token, may_stop):
                return "stop"
            if self.grammar and self.grammar.push(token):
                return "stop"
            if len(self.tokens) == self.limit:
                return "length"
        self._error = self.grammar.prepare() if self.grammar else None
        return "error" if self._error else None

    def report(self) -> None:
        if self._streams:
            self._deliver(self._delta(final=False))

    def finish(self, reason: FinishReason, error: Error | None = None) -> None:
        self.finished = True
        delta, stats, output = self._delta(final=True), self.stats, self.tokens[self.prompt_len :]
        stats.tau = self._round_tokens / stats.rounds if stats.rounds else 0.0
        stats.alpha = [
            a / r if r else 0.0 for a, r in zip(stats.accepted, stats.reached, strict=True)
        ]
        stats.ttft_s = self._first_token - self._arrived
        if self._last_token > self._first_token:
            seconds = self._last_token - self._first_token
            stats.decode_tokens_per_s = (len(output) - self._first_count) / seconds
        if error := error or self._error:
            delta = FailedDelta(delta.text, delta.token_ids, delta.logprobs, error=error)
        delta.finish_reason = reason
        delta.result = Result(
            finish_reason=reason,
            text="".join(self._pieces),
            token_ids=output,
            prompt_token_ids=self.source or self.tokens[: self.prompt_len],
            seed=self.sampling.seed,
            logprobs=None if self.sampling.logprobs is None else self._logprobs,
            error=str(error) if error else None,
            stats=stats,
            trace=self._trace if self._params.trace else None,
        )
        self._deliver(delta)

    def _delta(self, final: bool) -> Delta:
        first, self._delivered = self._delivered, len(self.tokens) - self.prompt_len
        self._pieces.append(self._text.take(final))
        logprobs = None if self.sampling.logprobs is None else self._logprobs[first:]
        return Delta(self._pieces[-1], self.tokens[self.prompt_len + first :], logprobs)

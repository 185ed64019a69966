"""A request in flight: what its client has received, and from where another driver can go on."""

import time
from concurrent.futures import Future
from dataclasses import replace

from dist_specdec.config.request import Progress, Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.sampling import draw_seed
from dist_specdec.errors import Error
from dist_specdec.results import Delta, FailedDelta, FinishReason, Logprob, Result

_STRIDE = 32  # tokens between the deltas of a request that does not stream: the most that it redoes


class Flight:
    """One request, from its submission to its result, over however many drivers that takes.

    It passes each driver's deltas on to the caller as if a single driver had sent them.
    """

    def __init__(self, request: Request, deliver: Deliver) -> None:
        seed = request.params.seed
        self._seed = draw_seed() if seed is None else seed  # here, so that all drivers share it
        self.request = request
        self.admitted: Future[None] = Future()  # the first driver's answer, which `submit` awaits
        self.cancelled = False
        self._fingerprint = ""  # of what computed its output, once it has any
        self._deliver = deliver
        self._prompt: list[int] | None = None
        self._admissions = 0
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] | None = None if request.params.logprobs is None else []
        self._prompt_logprobs: list[Logprob | None] | None = None
        self._submitted_at = time.perf_counter()
        self._first_token_s = 0.0

    @property
    def emitted(self) -> int:
        """The number of tokens received."""
        return len(self._tokens)

    def remainder(self) -> Request:
        """The request that makes a driver send whatever has not yet been received."""
        changes: dict[str, int | None] = {"seed": self._seed}
        if self._prompt_logprobs:
            changes["prompt_logprobs"] = None
        return replace(
            self.request,
            params=self.request.params.model_copy(update=changes),
            streams=True,
            stride=1 if self.request.streams else _STRIDE,
            progress=None if self._prompt is None else Progress(self._prompt, tuple(self._tokens)),
        )

    def admit(self, prompt: list[int]) -> None:
        """Note that a driver has accepted it, and made these tokens of its prompt."""
        self._prompt = prompt
        self._admissions += 1
        if not self.admitted.done():
            self.admitted.set_result(None)

    def take(self, delta: Delta) -> None:
        """Keep a driver's delta, and pass it on if the caller wants it."""
        if delta.token_ids and not self._tokens:
            self._fingerprint = delta.fingerprint
            self._first_token_s = time.perf_counter() - self._submitted_at
        self._pieces.append(delta.text)
        self._tokens += delta.token_ids
        if self._logprobs is not None:
            self._logprobs += delta.logprobs or ()
        self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
        if delta.result:
            self._complete(delta, delta.result)
        if delta.result or self.request.streams:
            self._deliver(delta)

    def end(self, reason: FinishReason, error: Error | None = None) -> None:
        """End it without a driver's help. If no driver has accepted it, `error` refuses it."""
        if not self.admitted.done():
            if error:
                self.admitted.set_exception(error)
                return
            self.admitted.set_result(None)
        last = FailedDelta("", [], error=error) if error else Delta("", [])
        last.finish_reason = reason
        last.fingerprint = self._fingerprint
        last.result = Result(
            reason,
            prompt_token_ids=self._prompt or [],
            seed=self._seed,
            error=str(error) if error else None,
        )
        self.take(last)

    def _complete(self, last: Delta, result: Result) -> None:
        """Put all that was received in the result, of which the last driver saw only a part."""
        result.text = "".join(self._pieces)
        result.token_ids = self._tokens
        result.logprobs = self._logprobs
        result.prompt_logprobs = self._prompt_logprobs
        if self._admissions > 1:
            result.stats.preemptions += self._admissions - 1
            result.stats.cached_tokens = min(result.stats.cached_tokens, len(self._prompt or ()))
            result.stats.ttft_s = self._first_token_s
        if not self.request.streams:  # this is the only delta that the caller gets
            last.text = result.text
            last.token_ids = list(result.token_ids)
            last.logprobs = result.logprobs
            last.prompt_logprobs = result.prompt_logprobs

"""`--compare`: decode again without the drafter, and say whether anything changed."""

from dataclasses import dataclass, replace
from typing import Any

from dist_specdec.client.batch import as_finished
from dist_specdec.config.request import Request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import EngineError
from dist_specdec.results import Result

_TOP_TOKENS = 1024  # the most log-probabilities that a request may ask for


@dataclass(frozen=True)
class Comparison:
    """How a speculative result compares with plain decoding. `generate` prints and records it."""

    lossless: bool
    speedup: float | None  # of decoding; None if the output was a single token
    first_difference: int | None = None  # a position in the output
    logit_gap: float | None = None  # there, the plain token's logit minus the speculative one's

    def __str__(self) -> str:
        verdict = "lossless: identical to plain decoding"
        if not self.lossless:
            gap = "unknown" if self.logit_gap is None else f"{self.logit_gap:.3g}"
            verdict = (
                f"differs from plain decoding at token {self.first_difference}, logit gap {gap}"
            )
        return verdict + (f"; speed-up {self.speedup:.2f}x" if self.speedup else "")


def compare(driver: DriverApi, request: Request, result: Result) -> Comparison:
    """Decode the request again at chain 0, with the result's seed, and compare the outputs."""

    def plainly(**changes: Any) -> Result:
        params = request.params.model_copy(update={"chain": 0, "seed": result.seed, **changes})
        (plain,) = as_finished(driver, [(0, replace(request, params=params, streams=False))])
        if plain.error:
            raise EngineError(plain.error)
        return plain

    plain = plainly()
    rate = plain.stats.decode_tokens_per_s
    speedup = result.stats.decode_tokens_per_s / rate if rate else None
    pairs = enumerate(zip(result.token_ids, plain.token_ids, strict=False))
    position = next((index for index, (token, expected) in pairs if token != expected), None)
    if position is None:
        if (result.token_ids, result.text) == (plain.token_ids, plain.text):
            return Comparison(lossless=True, speedup=speedup)
        shorter = min(len(result.token_ids), len(plain.token_ids))
        return Comparison(lossless=False, speedup=speedup, first_difference=shorter)
    top = (plainly(max_tokens=position + 1, logprobs=_TOP_TOKENS).logprobs or [])[-1].top
    token = result.token_ids[position]
    expected = plain.token_ids[position]
    gap = top[expected] - top[token] if token in top and expected in top else None
    return Comparison(lossless=False, speedup=speedup, first_difference=position, logit_gap=gap)

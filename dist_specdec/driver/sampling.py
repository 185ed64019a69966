"""Turning a request's `Params` into the `Sampling` that the ranks get.

A new sampling parameter is declared in `config/request.py`, carried by `protocol.Sampling`, copied
from one to the other here, and applied by the sampling kernels: see docs/extending.md.
"""

import secrets
from collections.abc import Collection

from dist_specdec.config.request import Request
from dist_specdec.protocol import Sampling

_COLDEST = 1e-5  # below this, dividing by the temperature is greedy or overflows
_SEED_BITS = 53  # so that a drawn seed is exact in JSON


def draw_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def make_sampling(request: Request, prompt_len: int, stop_ids: Collection[int]) -> Sampling:
    """How the ranks are to sample for `request`. A seed is drawn if it names none."""
    params = request.params
    is_greedy = params.temperature < _COLDEST or params.top_p == 0  # which keeps only the best
    return Sampling(
        seed=draw_seed() if params.seed is None else params.seed,
        temperature=0 if is_greedy else params.temperature,
        top_k=max(0, params.top_k),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=tuple(params.logit_bias.items()),
        banned=tuple(stop_ids),
        banned_until=prompt_len + params.min_tokens,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs or 0,
        forced_tokens=request.forced_tokens,
    )

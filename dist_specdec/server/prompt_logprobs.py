"""A prompt's log-probabilities, in the shape of vLLM's `prompt_logprobs`."""

from itertools import islice

from dist_specdec.results import Delta, Logprob
from dist_specdec.server.model import ServedModel
from dist_specdec.server.rendering import IMPOSSIBLE
from dist_specdec.server.validation import Json


def prompt_positions(first: Delta) -> list[Logprob | None]:
    """What a choice's first delta says of each prompt token: None for the first of them."""
    assert first.prompt_logprobs is not None
    return first.prompt_logprobs


def render_prompt_logprobs(first: Delta, top_count: int, model: ServedModel) -> list[Json | None]:
    """For each prompt token but the first, an object of it and the likeliest tokens, by id."""
    return [
        None if position is None else _by_id(position, top_count, model)
        for position in prompt_positions(first)
    ]


def _by_id(position: Logprob, top_count: int, model: ServedModel) -> Json:
    """The prompt's own token comes first. Its rank is known only if it is among the likeliest."""
    likeliest = dict(islice(position.top.items(), top_count))
    ranks = {token: rank for rank, token in enumerate(likeliest, 1)}
    return {
        str(token): {
            "logprob": max(IMPOSSIBLE, logprob),
            "rank": ranks.get(token),
            "decoded_token": model.token_bytes(token).decode(errors="replace"),
        }
        for token, logprob in ({position.token_id: position.logprob} | likeliest).items()
    }

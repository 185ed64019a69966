"""Statistics over several requests. Counts are summed first, so long requests weigh more."""

from collections.abc import Sequence
from itertools import zip_longest

from dist_specdec.results import Stats


def pooled_tau(stats: Sequence[Stats]) -> float:
    """The mean number of tokens that a round emits."""
    tokens = sum(request.tau * request.rounds for request in stats)
    return tokens / max(1, sum(request.rounds for request in stats))


def pooled_alpha(stats: Sequence[Stats]) -> list[float]:
    """The acceptance rate at each depth that was reached, given acceptance so far."""
    reached = map(sum, zip_longest(*(request.reached for request in stats), fillvalue=0))
    accepted = map(sum, zip_longest(*(request.accepted for request in stats), fillvalue=0))
    return [hits / tries for hits, tries in zip(accepted, reached, strict=True) if tries]

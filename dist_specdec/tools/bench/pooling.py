"""Statistics over several requests. Counts are summed first, so long requests weigh more."""

from collections.abc import Sequence
from itertools import zip_longest

from dist_specdec.results import Stats


def pooled_tau(stats: Sequence[Stats]) -> float:
    return sum(each.tau * each.rounds for each in stats) / max(1, sum(s.rounds for s in stats))


def pooled_alpha(stats: Sequence[Stats]) -> list[float]:
    """For each depth that was reached."""
    reached = map(sum, zip_longest(*(each.reached for each in stats), fillvalue=0))
    accepted = map(sum, zip_longest(*(each.accepted for each in stats), fillvalue=0))
    return [hits / tries for hits, tries in zip(accepted, reached, strict=True) if tries]

"""Choosing the likeliest candidates of a tree search, on the host.

This defines what `SearchKernels.select` does. A round that stops between drafting and verifying
uses it in that kernel's place.
"""

from collections.abc import Sequence

from dist_specdec.confidence import Prices
from dist_specdec.kernels.search import LEAST_CHANCE, Quota
from dist_specdec.protocol import NO_DRAFT


def graft(tokens: list[int], parents: list[int], chances: list[float], quota: Quota) -> None:
    """Hang a sequence's given chain on its grown tree, so that no two siblings are equal.

    Where the tree has a given draft already, that node takes the better of the two chances, and
    the given one becomes a `NO_DRAFT`. No given draft keeps a better chance than the one before it.
    """
    first_given = quota.root + 1 + quota.grown
    grown = {(parents[node], tokens[node]): node for node in range(quota.root + 1, first_given)}
    parent = quota.root
    chance = chances[parent]
    for node in range(first_given, first_given + quota.given):
        drafted = tokens[node] != NO_DRAFT
        chance = min(chance, chances[node]) if drafted and chances[node] >= LEAST_CHANCE else 0.0
        chances[node] = chance
        parents[node] = parent
        parent = grown.get((parent, tokens[node]), node) if drafted else node
        if parent != node:
            chances[parent] = max(chances[parent], chance)
            chances[node] = 0.0
            tokens[node] = NO_DRAFT


def ranked(chances: Sequence[float], quota: Quota) -> list[int]:
    """A sequence's `quota.most` likeliest drafts, best first. Ties go to the earlier node."""
    drafts = range(quota.root + 1, quota.root + 1 + quota.grown + quota.given)
    return sorted(drafts, key=lambda node: -chances[node])[: quota.most]


def share(
    chances: Sequence[float], quotas: Sequence[Quota], budget: int, prices: Prices | None = None
) -> list[list[int]]:
    """Each sequence's drafts, `budget` in all: its least, and then the batch's best of the rest.

    With `prices` it takes only as many of the rest as pay. Ties go to the earlier sequence.
    """
    rankings = [ranked(chances, quota) for quota in quotas]
    counts = [quota.least for quota in quotas]
    contenders = [
        (chances[node], sequence)
        for sequence, ranking in enumerate(rankings)
        for node in ranking[counts[sequence] :]
    ]
    contenders.sort(key=lambda entry: -entry[0])
    extra = budget - sum(counts)
    if prices:
        extra = min(extra, prices.best_count([chance for chance, _ in contenders]))
    for _, sequence in contenders[:extra]:
        counts[sequence] += 1
    return [ranking[:count] for ranking, count in zip(rankings, counts, strict=True)]

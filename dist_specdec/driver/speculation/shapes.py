"""The shapes that a round's drafts may take, and how many of them should be accepted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN, MAX_TREE

# What `chain: auto` chooses among. They are few, since each is a recording of its own.
WIDTHS = np.array([1, 2, 4, CHOICES])
DEPTHS = np.array([1, 2, 3, 4, 5, 6, 7, 9, 11, 13, MAX_CHAIN])
SIZES = np.array([*DEPTHS, 23, 31, 47, MAX_TREE])


class Shape(NamedTuple):
    """One sequence's drafts in a round. A chain has a width of 1, and as many drafts as depths."""

    depth: int
    width: int  # the candidates at each depth
    drafts: int  # those of them that are verified

    @classmethod
    def chain(cls, drafts: int) -> "Shape":
        return cls(drafts, 1, drafts)

    @classmethod
    def tree(cls, drafts: int, depth: int) -> "Shape":
        """A tree of so many drafts, or of all that fit within `depth`."""
        depth = min(depth, drafts)
        width = min(CHOICES, -(-drafts // min(depth, 2)))  # a depth seldom earns over half
        return cls(depth, width, min(drafts, depth * width))


def expected_accepted(rates: Sequence[float], runners_up: Sequence[float]) -> np.ndarray:
    """The drafts that a round should accept, by `WIDTHS`, `DEPTHS` and `SIZES`.

    At each depth the drafter's best choice is right at its rate of `rates`. When it is wrong, the
    others are right in their shares of `runners_up`. This runs the search on those averages. A real
    search knows each node's own chance, and so does a little better with any shape.
    """
    expected = np.zeros((len(WIDTHS), len(DEPTHS), len(SIZES)))
    shares = np.array([[rate, *((1 - rate) * share for share in runners_up)] for rate in rates])
    shares = np.minimum.accumulate(shares, 1)  # no choice is right more often than a better one
    for by_depth, width in zip(expected, WIDTHS, strict=True):
        chances = np.zeros((MAX_CHAIN, CHOICES))  # of the candidates, by depth
        parents = np.ones(1)
        for depth, own in enumerate(shares):
            parents = np.sort(np.outer(parents, own).ravel())[: -width - 1 : -1]
            chances[depth, :width] = parents
        reached = chances * (np.arange(MAX_CHAIN)[:, None] < DEPTHS[:, None, None])
        best_first = np.sort(reached.reshape(len(DEPTHS), -1))[:, ::-1]
        by_depth[:] = best_first.cumsum(1)[:, SIZES - 1]
    return expected

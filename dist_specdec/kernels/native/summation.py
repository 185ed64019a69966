"""Orders of summation, as tables for the C kernels.

The tables are cached for good, since recorded calls hold their addresses.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from dist_specdec.config.summation import PartialSums, Reduction, Sum, stack_depth


class Order(NamedTuple):
    """A product's order of sums: the fields of summation.h's struct."""

    leaves: np.ndarray  # int64 [leaves, 2]: where each stops, and the additions that follow it
    depth: int
    parts: int


@cache
def product_order(sums: PartialSums | None, inputs: int) -> Order:
    """The order that `sums` prescribes, or else a single leaf with all the inputs."""
    sums = sums or PartialSums((Sum(range(inputs)),))
    leaves = [(leaf.inputs.stop, additions) for leaf, additions in sums.leaves]
    return Order(np.array(leaves, np.int64), stack_depth(sums.leaves) + 1, len(sums.subtrees))


@cache
def reduction_terms(reduction: Reduction) -> np.ndarray:
    """int64 `[terms, 2]`: each part's place, and the additions that follow it."""
    return np.array(list(zip(reduction.places, reduction.additions, strict=True)), np.int64)

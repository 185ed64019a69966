"""The order of summation in a row-parallel linear, which is the same at every TP degree.

Floating-point addition is not associative, so ranks that each summed their own share would round
differently at each degree. Instead the whole matrix defines one expression. Each block of its
`Split` is a leaf, summed from zero, and a binary tree adds the leaves. With eight heads:

    ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7))

A rank computes the largest subtrees within its share, and the all-reduce computes the rest. At TP 2
the ranks send 0-3 and 4-7. At TP 3 they send 0-1 and 2; 3 and 4-5; and 6-7. The tree halves its
blocks as `share` does, so at a power of two each rank sends one part.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from dist_specdec.config.sharding import INPUTS, MAX_GRAIN, MIN_GRAIN, Split, nested_share
from dist_specdec.config.tensors import Manifest


class Term(NamedTuple):
    """One step of adding up a tree on a stack: push this sum, then add the top two, so often."""

    subtree: "Sum"
    additions: int


@dataclass(frozen=True)
class Sum:
    """A sum over a range of inputs: a leaf, which a kernel takes in order, or left + right."""

    inputs: range
    halves: "tuple[Sum, Sum] | None" = None

    def __add__(self, right: "Sum") -> "Sum":
        return Sum(range(self.inputs.start, right.inputs.stop), (self, right))

    def terms(self, kept_whole: "Callable[[Sum], bool]" = lambda _: False) -> list[Term]:
        """The tree in postfix order, cut into its leaves or the largest subtrees `kept_whole`."""
        if self.halves is None or kept_whole(self):
            return [Term(self, 0)]
        left, right = self.halves
        *earlier, last = left.terms(kept_whole) + right.terms(kept_whole)
        return [*earlier, Term(last.subtree, last.additions + 1)]

    def counted_from(self, first: int) -> "Sum":
        """The same tree, for a rank whose input 0 is the whole matrix's input `first`."""
        if self.halves is None:
            return Sum(range(self.inputs.start - first, self.inputs.stop - first))
        left, right = self.halves
        return left.counted_from(first) + right.counted_from(first)


def stack_depth(terms: list[Term]) -> int:
    """The most sums that wait on the stack, once a term's additions are done."""
    depth = deepest = 0
    for term in terms:
        depth += 1 - term.additions
        deepest = max(deepest, depth)
    return deepest


@dataclass(frozen=True, eq=False)  # compared by identity, since kernels look it up in every pass
class PartialSums:
    """What a rank's product computes: one part for each of these subtrees of its inputs."""

    subtrees: tuple[Sum, ...]
    # Every leaf of the whole matrix starts at a multiple of this power of two. Kernels take the
    # inputs in runs no longer than that, so that all ranks of all degrees have the same runs.
    grain: int = MAX_GRAIN

    @property
    def leaves(self) -> list[Term]:
        """The terms that leave the parts on the stack."""
        return [term for subtree in self.subtrees for term in subtree.terms()]


@dataclass(frozen=True)
class Reduction:
    """What an all-reduce computes: the additions that finish a sum from the ranks' parts."""

    room: int  # the most parts that a rank sends; part i of rank r has place r x room + i
    places: tuple[int, ...]  # of the parts, in the order in which they are pushed
    additions: tuple[int, ...]  # after each of them, as in `Term`


@cache
def in_rank_order(size: int) -> Reduction:
    """One part from each rank, added from first to last. The rounding depends on `size`."""
    return Reduction(1, tuple(range(size)), (0, *[1] * (size - 1)))


@cache
def over_groups(reduction: Reduction, members: int, groups: int) -> Reduction:
    """A reduction within each of some groups of ranks, whose results are then added in order.

    In data-parallel attention all groups but one send zeros for a row, so those last additions
    round nothing.
    """
    stride = members * reduction.room
    places = [group * stride + place for group in range(groups) for place in reduction.places]
    *earlier, last = reduction.additions
    additions = reduction.additions + (*earlier, last + 1) * (groups - 1)
    return Reduction(reduction.room, tuple(places), additions)


def sum_tree(split: Split, inputs: int) -> Sum | None:
    """The tree for a matrix with so many inputs, or None if kernels cannot stop between blocks."""
    if any(split.edge(inputs, block) % MIN_GRAIN for block in range(split.blocks)):
        return None

    def node(index: int, siblings: int) -> Sum:
        """The sum that rank `index` holds at TP `siblings`."""
        blocks = nested_share(split.blocks, index, siblings)
        if len(blocks) == 1:
            return Sum(range(split.edge(inputs, blocks.start), split.edge(inputs, blocks.stop)))
        return node(2 * index, 2 * siblings) + node(2 * index + 1, 2 * siblings)

    return node(0, 1)


def has_fixed_order(manifest: Manifest) -> bool:
    """Whether each of a model's row-parallel matrices has a tree, and so rounds alike at any TP."""
    sums = {
        (spec.split, spec.shape[INPUTS])
        for spec in manifest.values()
        if spec.split and spec.split.axis == INPUTS
    }
    return all(sum_tree(split, inputs) for split, inputs in sums)


@cache
def divide_sum(
    split: Split, inputs: int, rank: int, size: int
) -> tuple[PartialSums, Reduction] | None:
    """Divide a matrix's tree between one of `size` ranks and the all-reduce, if it has a tree."""
    if (tree := sum_tree(split, inputs)) is None:
        return None
    shares = [split.spans(inputs, peer, size)[0] for peer in range(size)]

    def holder(subtree: Sum) -> int:
        """The rank that holds a subtree's first input."""
        return next(peer for peer, held in enumerate(shares) if subtree.inputs.start in held)

    terms = tree.terms(lambda subtree: subtree.inputs[-1] in shares[holder(subtree)])
    sent = [[part for part, _ in terms if holder(part) == peer] for peer in range(size)]
    room = max(map(len, sent))
    places = [peer * room + index for peer in range(size) for index in range(len(sent[peer]))]
    grain = math.gcd(MAX_GRAIN, *(leaf.inputs.start for leaf, _ in tree.terms()))
    return (
        PartialSums(tuple(part.counted_from(shares[rank].start) for part in sent[rank]), grain),
        Reduction(room, tuple(places), tuple(term.additions for term in terms)),
    )


@cache
def separate_leaves(split: Split, inputs: int, rank: int, size: int) -> PartialSums:
    """A rank's leaves, each as a part of its own: for experts, whose sums are in fixed point."""
    divided = divide_sum(split, inputs, rank, size)
    assert divided
    sums, _ = divided
    return PartialSums(tuple(leaf for leaf, _ in sums.leaves), sums.grain)

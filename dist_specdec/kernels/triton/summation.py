"""The order of a product's sums on a GPU: which programs take which leaves, and who adds them up.

The tree of additions is fixed, but not who computes its nodes. A program takes any subtree, called
a span, and the kernel that reads the product finishes the tree. So the number of spans may follow
the rows and the rank's outputs, and no bit changes.

Within a span, a left half's sum waits in a numbered slot until the right half is done. Sums of
small subtrees, which come and go often, get the first slots, and those are registers. Any further
slots are parked in a scratch that the program has to itself.
"""

from functools import cache, reduce
from itertools import accumulate, chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.sharding import MAX_GRAIN
from dist_specdec.config.summation import PartialSums, Sum
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.triton.launching import Launch, blocks

# For a matrix with no order of its own.
_MAX_LEAVES = 8  # enough programs for one row of a narrow matrix to fill the GPU
_MIN_LEAF = 512  # inputs
_ADDED_AT_ONCE = 512  # values that one program of `_add_parts` takes


class Leaf(NamedTuple):
    """Where a leaf's inputs stop, and what a program then does with its sum."""

    stop: int
    added: int = 0  # a bit for each slot whose sum it adds, from the lowest slot up
    slot: int = 0  # in which the result then waits; a span's whole sum is left in slot 0


LEAF_FIELDS = tl.constexpr(len(Leaf._fields))


class Spans(NamedTuple):
    """A product's leaves, dealt to programs. The tables are int32, on the device."""

    first_leaves: Tensor  # [spans]
    edges: Tensor  # [spans + 1]: the inputs at which they start
    leaves: Tensor  # [leaves + 1, the fields of `Leaf`]
    slots: int  # that a program needs
    additions: tuple[int, ...]  # that follow each span, to leave the product's parts


class SpanSums(NamedTuple):
    """This backend's form of an `Unsummed` product."""

    spans: Tensor  # fp32 [spans, rows, outputs]
    additions: tuple[int, ...]  # as in `Spans`

    @classmethod
    def of(cls, product: "SpanSums | Tensor") -> "SpanSums":
        """Any product in this form. An activation is a single span."""
        return cls(product[None], (0,)) if isinstance(product, Tensor) else product


@cache
def left_to_right(inputs: int) -> PartialSums:
    """The order for a matrix that has all its inputs: a few leaves, added from first to last.

    It must not depend on the outputs, of which a rank has only some.
    """
    count = max(1, min(_MAX_LEAVES, inputs // _MIN_LEAF))
    length = blocks(inputs, count * MAX_GRAIN) * MAX_GRAIN
    leaves = (Sum(range(inputs)[start : start + length]) for start in range(0, inputs, length))
    return PartialSums((reduce(Sum.__add__, leaves),))


@cache  # for good, since CUDA graphs hold the tables' addresses
def deal(sums: PartialSums, wanted: int, device: torch.device) -> Spans:
    """Cut the sums into at least `wanted` spans, as far as there are leaves."""
    inputs = sums.subtrees[-1].inputs.stop

    def is_short(subtree: Sum) -> bool:
        return len(subtree.inputs) * wanted <= inputs

    spans = [span for subtree in sums.subtrees for span in subtree.terms(is_short)]
    leaves = [_leaves(span.subtree) for span in spans]
    return Spans(
        first_leaves=upload([0, *accumulate(map(len, leaves[:-1]))], device),
        edges=upload([0, *(span.subtree.inputs.stop for span in spans)], device),
        leaves=upload([*chain(*leaves), Leaf(inputs)], device),  # a program reads one ahead
        slots=1 + max(leaf.slot for leaf in chain(*leaves)),
        additions=tuple(span.additions for span in spans),
    )


def _leaves(subtree: Sum) -> list[Leaf]:
    """The steps that sum a subtree. Its left half waits just above the right half's slots."""
    if subtree.halves is None:
        return [Leaf(subtree.inputs.stop)]
    (*left, left_end), (*right, right_end) = map(_leaves, subtree.halves)
    slot = max((leaf.slot + 1 for leaf in right), default=0)
    added = right_end.added | 1 << slot
    return [*left, left_end._replace(slot=slot), *right, right_end._replace(added=added)]


def add_spans(launch: Launch, product: SpanSums) -> Tensor:
    """A product's parts, `[parts, rows, outputs]`. It takes no kernel if each is one span."""
    spans, additions = product
    if not any(additions):
        return spans
    return add_parts(launch, spans, tuple(range(len(spans))), additions)


def add_parts(
    launch: Launch, parts: Tensor, places: tuple[int, ...], additions: tuple[int, ...]
) -> Tensor:
    """Push and add the `parts` at `places`, as in a `Reduction`. Returns the stack that is left.

    That is `[places, ...]` to `[sums, ...]`. The parts are a product's spans, or all ranks' parts.
    """
    y = parts.new_empty(len(places) - sum(additions), *parts.shape[1:])
    size = y[0].numel()
    grid = (blocks(size, _ADDED_AT_ONCE),)
    launch(
        _add_parts, grid, y, parts, size, PLACES=places, ADDITIONS=additions, BLOCK=_ADDED_AT_ONCE
    )
    return y


@triton.jit
def read_leaf(leaf: tl.tensor) -> tuple[tl.tensor, ...]:
    """The fields of a `Leaf`."""
    return tl.load(leaf), tl.load(leaf + 1), tl.load(leaf + 2)


@triton.jit
def load_sum(
    first: tl.tensor, stride: tl.tensor, wanted: tl.tensor, ADDITIONS: tl.constexpr
) -> tl.tensor:
    """Load values of a product with one part, by adding its spans, which lie `stride` apart.

    `first` points into the first span. Values that are not `wanted` are zero.
    """
    stack = ()  # type: tuple[tl.tensor, ...]
    for span in tl.static_range(len(ADDITIONS)):
        total = tl.load(first + span * stride, wanted, 0.0)
        for _ in tl.static_range(tl.constexpr(ADDITIONS[span])):
            total = stack[0] + total
            stack = stack[1:]
        stack = (total,) + stack
    return stack[0]


@triton.jit
def _add_parts(
    y: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    PLACES: tl.constexpr,
    ADDITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The loops unroll, so the stack is only the compiler's, and all loads can start at once."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    stride = tl.cast(size, tl.int64)
    # Its top comes first. Triton would try to compile an annotation.
    stack = ()  # type: tuple[tl.tensor, ...]
    for term in tl.static_range(len(PLACES)):
        total = tl.load(parts + PLACES[term] * stride + at, at < size)
        for _ in tl.static_range(tl.constexpr(ADDITIONS[term])):
            total = stack[0] + total
            stack = stack[1:]
        stack = (total,) + stack
    for part in tl.static_range(len(stack)):
        tl.store(y + part * stride + at, stack[len(stack) - 1 - part], at < size)

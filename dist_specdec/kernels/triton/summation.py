"""The order of a product's sums on a GPU: which programs take which leaves, and who adds them up.

The tree of additions is fixed, but not who computes its nodes. A program takes any subtree (a span)
that its registers can hold, and `add_parts` finishes the tree. So the number of spans may follow
the rows and the rank's outputs, and no bit changes.
"""

from functools import cache, reduce
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.sharding import MAX_GRAIN
from dist_specdec.config.summation import PartialSums, Sum, stack_depth
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.triton.launching import Launch, blocks

# For a matrix with no order of its own.
_MAX_LEAVES = 8  # enough programs for one row of a narrow matrix to fill the GPU
_MIN_LEAF = 512  # inputs
_ADDED_AT_ONCE = 512  # values that one program of `_add_parts` takes


class Spans(NamedTuple):
    """A product's leaves, dealt to programs. The tables are int32, on the device."""

    first_leaves: Tensor  # [spans]
    edges: Tensor  # [spans + 1]: the inputs at which they start
    leaves: Tensor  # [leaves + 1, 2]: where each stops, and the additions that follow it
    depth: int  # the most sums that wait on a program's stack
    additions: tuple[int, ...]  # that follow each span, to leave the product's parts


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
def deal(sums: PartialSums, wanted: int, max_depth: int, device: torch.device) -> Spans:
    """Cut the sums into at least `wanted` spans, as far as there are leaves."""
    inputs = sums.subtrees[-1].inputs.stop

    def suits_a_program(subtree: Sum) -> bool:
        short = len(subtree.inputs) * wanted <= inputs
        return short and stack_depth(subtree.terms()) <= max_depth

    spans = [span for subtree in sums.subtrees for span in subtree.terms(suits_a_program)]
    terms = [span.subtree.terms() for span in spans]
    leaves = [(leaf.inputs.stop, additions) for span in terms for leaf, additions in span]
    return Spans(
        first_leaves=upload([0, *accumulate(map(len, terms[:-1]))], device),
        edges=upload([0, *(span.subtree.inputs.stop for span in spans)], device),
        leaves=upload([*leaves, (inputs, 0)], device),  # a program reads one ahead
        depth=max(map(stack_depth, terms)),
        additions=tuple(span.additions for span in spans),
    )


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

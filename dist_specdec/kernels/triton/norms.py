"""The kernel between two blocks: it adds the first's output to the residual, and norms the result.

It is compiled apart for each way of cutting a product into spans, and those follow the rows and the
TP degree. So no rounding is left to the compiler: see `sum_in_pairs`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.interface import Norm, Update
from dist_specdec.kernels.triton.launching import Launch, power_of_two
from dist_specdec.kernels.triton.summation import SpanSums, load_sum

# A program holds a whole row, so its warps grow with the width.
_COLUMNS_PER_WARP = 512
_MAX_WARPS = 16
_MAX_HALVINGS = tl.constexpr(20)  # Triton's tensors have at most 2^20 values


def add_and_norm(
    launch: Launch, x: Tensor, update: Update | None, norm: Norm | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`x` after the update, and its norm in `dtype`. A step that is None changes nothing."""
    rows, width = x.shape
    updated = x.new_empty(x.shape) if update else None
    normed = x.new_empty(x.shape, dtype=dtype) if norm else None
    output, output_norm, scale = update or (x, None, 1.0)
    spans, additions = SpanSums.of(output)
    block = power_of_two(width)
    launch(
        _add_and_norm,
        (rows,),
        *(updated, normed, x, width),
        *(spans, *_arguments(output_norm), float(scale), *_arguments(norm)),
        ADDITIONS=additions,
        BLOCK=block,
        num_warps=min(max(block // _COLUMNS_PER_WARP, 1), _MAX_WARPS),
        enable_fp_fusion=False,
    )
    x = x if updated is None else updated
    return x, x if normed is None else normed


def _arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """A norm's weight and epsilon, as the kernel takes them."""
    return (norm.weight, float(norm.eps)) if norm else (None, 0.0)


@triton.jit
def sum_in_pairs(values: tl.tensor) -> tl.tensor:
    """The sum of each row of `[rows, n]`, as `[rows, 1]`, in an order that no layout changes.

    The order of a long `tl.sum` follows how the compiler deals the values to threads. A sum of two
    has only one result, so this adds neighbours until one is left. Launch it without fp fusion.
    """
    for _ in tl.static_range(_MAX_HALVINGS):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return values


@triton.jit
def shrinkage(squares: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """RMSNorm's factor for each row of `[rows, n]` squares of `count` values: `[rows, 1]`."""
    return tl.rsqrt(sum_in_pairs(squares) / count + eps)


@triton.jit
def _add_and_norm(
    updated: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    output_weight: tl.tensor,
    output_eps: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ADDITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row. A step is left out if the pointer that it writes to, or its weight, is None."""
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    values = tl.load(x + at, inside, 0.0)
    if normed is not None:  # before the sums, whose barriers a load could not pass
        weights = tl.load(weight + column, inside, 0.0)
    if updated is not None:
        output = load_sum(spans + at, tl.num_programs(0).to(tl.int64) * width, inside, ADDITIONS)
        if output_weight is not None:
            output_weights = tl.load(output_weight + column, inside, 0.0)
            output = output * shrinkage(output * output, width, output_eps) * output_weights
        values = (values + output) * scale
        tl.store(updated + at, values, inside)
    if normed is not None:
        tl.store(normed + at, values * shrinkage(values * values, width, eps) * weights, inside)

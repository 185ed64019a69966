"""Norms, sums and activations. A program never sees more than one row."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.kernels.triton.launching import Launch, blocks, power_of_two

_BLOCK = 1024  # columns that one element-wise program takes
# A norm's program holds a whole row, so its warps grow with the width.
_COLUMNS_PER_WARP = 512
_MAX_WARPS = 16


def rms_norm(launch: Launch, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = x.new_empty(x.shape)
    width = x.shape[1]
    block = power_of_two(width)
    warps = min(max(block // _COLUMNS_PER_WARP, 1), _MAX_WARPS)
    launch(_rms_norm, (len(x),), y, x, weight, width, float(eps), BLOCK=block, num_warps=warps)
    return y


def add(launch: Launch, x: Tensor, other: Tensor, scale: float) -> Tensor:
    return _by_element(launch, _add, x.shape[1], x, other, float(scale), ONE_ROW=other.ndim == 1)


def gated(launch: Launch, x: Tensor, activation: Activation) -> Tensor:
    return _by_element(launch, _gated, x.shape[1] // 2, x, GELU=activation == "gelu_tanh")


def soft_cap(launch: Launch, x: Tensor, cap: float) -> Tensor:
    return _by_element(launch, _soft_cap, x.shape[1], x, float(cap))


def _by_element(
    launch: Launch, kernel: Any, width: int, x: Tensor, *others: Any, **constants: Any
) -> Tensor:
    """Launch an element-wise kernel, for an output of `[rows, width]`."""
    y = x.new_empty(len(x), width)
    launch(kernel, (len(x), blocks(width, _BLOCK)), y, width, x, *others, BLOCK=_BLOCK, **constants)
    return y


@triton.jit
def _rms_norm(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    column = tl.arange(0, BLOCK)
    values = tl.load(x + row + column, column < width, 0.0)
    weights = tl.load(weight + column, column < width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    tl.store(y + row + column, values * weights, column < width)


@triton.jit
def _add(
    y: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    scale: tl.tensor,
    ONE_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    added = tl.load(other + column, inside) if ONE_ROW else tl.load(other + at, inside)
    tl.store(y + at, (tl.load(x + at, inside) + added) * scale, inside)


@triton.jit
def _gated(
    y: tl.tensor, width: tl.tensor, x: tl.tensor, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * width
    inside = column < width
    gate = tl.load(x + 2 * row + column, inside)
    up = tl.load(x + 2 * row + width + column, inside)
    # Both are gate x sigmoid(z), since (1 + tanh(u)) / 2 = sigmoid(2u).
    z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    small = tl.exp(-tl.abs(z))
    tl.store(y + row + column, gate * tl.where(z < 0, small, 1.0) / (1 + small) * up, inside)


@triton.jit
def _soft_cap(
    y: tl.tensor, width: tl.tensor, x: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    z = tl.load(x + at, inside) / cap
    small = tl.exp(-2 * tl.abs(z))
    tl.store(y + at, tl.where(z < 0, small - 1, 1 - small) / (1 + small) * cap, inside)

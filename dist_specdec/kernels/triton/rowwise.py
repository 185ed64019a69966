"""Sums and activations. A program never sees more than one row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.kernels.triton.launching import Launch, blocks
from dist_specdec.kernels.triton.summation import SpanSums, load_sum

_BLOCK = 1024  # columns that one element-wise program takes


def add(launch: Launch, x: Tensor, other: Tensor, scale: float) -> Tensor:
    y = x.new_empty(x.shape)
    return _by_element(launch, _add, y, x, other, float(scale), ONE_ROW=other.ndim == 1)


def gated(launch: Launch, x: SpanSums, activation: Activation, dtype: torch.dtype) -> Tensor:
    _, rows, both = x.spans.shape
    y = x.spans.new_empty(rows, both // 2, dtype=dtype)
    constants = {"GELU": activation == "gelu_tanh", "ADDITIONS": x.additions}
    return _by_element(launch, _gated, y, x.spans, **constants)


def relu(launch: Launch, x: Tensor, squared: bool) -> Tensor:
    return _by_element(launch, _relu, x.new_empty(x.shape), x, SQUARED=squared)


def soft_cap(launch: Launch, x: Tensor, cap: float) -> Tensor:
    return _by_element(launch, _soft_cap, x.new_empty(x.shape), x, float(cap))


def _by_element(launch: Launch, kernel: Any, y: Tensor, *inputs: Any, **constants: Any) -> Tensor:
    """Launch an element-wise kernel that fills `y`, which is `[rows, width]`."""
    rows, width = y.shape
    grid = rows, blocks(width, _BLOCK)
    # Without fp fusion, so that a kernel rounds alike for any number of spans.
    launch(kernel, grid, y, width, *inputs, BLOCK=_BLOCK, enable_fp_fusion=False, **constants)
    return y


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
    y: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    GELU: tl.constexpr,
    ADDITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * width
    inside = column < width
    stride = tl.num_programs(0).to(tl.int64) * 2 * width
    gate = load_sum(spans + 2 * row + column, stride, inside, ADDITIONS)
    up = load_sum(spans + 2 * row + width + column, stride, inside, ADDITIONS)
    # Both are gate x sigmoid(z), since (1 + tanh(u)) / 2 = sigmoid(2u).
    z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    small = tl.exp(-tl.abs(z))
    tl.store(y + row + column, gate * tl.where(z < 0, small, 1.0) / (1 + small) * up, inside)


@triton.jit
def _relu(
    y: tl.tensor, width: tl.tensor, x: tl.tensor, SQUARED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    values = tl.load(x + at, inside)
    values = tl.where(values < 0, 0.0, values)  # unlike `maximum`, it keeps a NaN
    tl.store(y + at, values * values if SQUARED else values, inside)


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

"""Matrix products, split along the inputs (split-K), and embedding lookups.

The weights are the tensor core's 64-row operand, so any number of rows uses the same instruction.
The inputs are cut into spans by the matrix's shape alone. One kernel sums each span from its first
input to its last, and a second sums the spans in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.triton.launching import FULL_WAVE, TYPES, Launch, blocks
from dist_specdec.kernels.triton.matrices import Matrix, read_tile

# These set where spans end, and so the order of sums.
_OPERAND_ROWS = 64  # outputs in the tensor core's weight operand
_WAVES_PLAIN = 3  # programs wanted for each multiprocessor
_WAVES_QUANTIZED = 6  # more, where they also expand weights
_MAX_SPANS = 8  # each one's sums are written and read again
_MIN_SPAN = 512  # inputs
_SPAN_UNIT = 128  # inputs; a multiple of every tile's

_ROUNDED_IN_KERNEL_ROWS = 16  # with so few rows of a plain product, the kernel has time to round x
_SUM_BLOCK = 512  # values that one program of `_sum_parts` adds up
_EMBED_ROWS = 16  # tokens that one program looks up
_EMBED_COLUMNS = 128  # of a plain table; a quantized one is read by its own blocks


class Tile(NamedTuple):
    """What one program takes at a time, and the warps and pipeline stages that it runs with."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _tile(rows: int, matrix: Matrix, dtype: torch.dtype) -> Tile:
    """The tile for a product. It may depend on the rows, since it sets no order of sums."""
    if dtype == torch.float32:  # no tensor cores, so the operands must fit in registers
        inputs = matrix.block if matrix.bits else 32
        return Tile(rows=16, outputs=64, inputs=inputs, warps=4, stages=2)
    if rows <= 32:  # bound by reading the weights, so many small programs
        height = 16 if rows <= 16 else 32
        if matrix.bits:
            return Tile(rows=height, outputs=64, inputs=matrix.block, warps=4, stages=4)
        return Tile(rows=height, outputs=64, inputs=128, warps=4, stages=3)
    if matrix.bits:  # on sm_80, the warps of a squarer tile would each expand the same weights
        return Tile(rows=64, outputs=128, inputs=matrix.block, warps=4, stages=3)
    return Tile(rows=64 if rows <= 64 else 128, outputs=128, inputs=64, warps=8, stages=3)


def _span(matrix: Matrix) -> int:
    """The inputs in a span: few enough that a product with one row fills the GPU."""
    waves = _WAVES_QUANTIZED if matrix.bits else _WAVES_PLAIN
    wanted = FULL_WAVE * waves // blocks(matrix.outputs, _OPERAND_ROWS)
    spans = max(1, min(wanted, _MAX_SPANS, matrix.inputs // _MIN_SPAN))
    return blocks(matrix.inputs, spans * _SPAN_UNIT) * _SPAN_UNIT


def linear(launch: Launch, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Launch `_multiply` for each span's `[rows, outputs]`, and then sum the spans."""
    rows = len(x)
    span = _span(matrix)
    spans = blocks(matrix.inputs, span)
    tile = _tile(rows, matrix, dtype)
    if matrix.bits or rows > _ROUNDED_IN_KERNEL_ROWS:
        x = x.to(dtype)
    parts = x.new_empty(spans, rows, matrix.outputs, dtype=torch.float32)
    launch(
        _multiply,
        (blocks(rows, tile.rows) * blocks(matrix.outputs, tile.outputs), spans),
        *(parts, x, *matrix.arguments, rows, span),
        **matrix.constants,
        DTYPE=TYPES[dtype],
        M=tile.rows,
        N=tile.outputs,
        K=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return sum_parts(launch, parts)


def sum_parts(launch: Launch, parts: Tensor) -> Tensor:
    """Sum over the first dimension, in order: a product's spans, or an all-reduce's ranks."""
    if len(parts) == 1:
        return parts[0]
    y = parts.new_empty(parts.shape[1:])
    grid = (blocks(y.numel(), _SUM_BLOCK),)
    launch(_sum_parts, grid, y, parts, y.numel(), PARTS=len(parts), BLOCK=_SUM_BLOCK)
    return y


def embed(
    launch: Launch, tokens: Tensor, table: Matrix, first: int, scale: float, dtype: torch.dtype
) -> Tensor:
    rows = len(tokens)
    block = table.block if table.bits else _EMBED_COLUMNS
    y = tokens.new_empty(rows, table.inputs, dtype=torch.float32)
    launch(
        _embed,
        (blocks(rows, _EMBED_ROWS), blocks(table.inputs, block)),
        *(y, tokens, *table.arguments, rows, first, float(scale)),
        **table.constants,
        DTYPE=TYPES[dtype],
        N=_EMBED_ROWS,
        K=block,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    y: tl.tensor,
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One span's sums for a tile of M rows and N outputs, taking K inputs at a time."""
    # Neighbouring programs share their weights, which so come from memory once.
    row_tiles = (rows + M - 1) // M
    part = tl.program_id(1)
    m = tl.program_id(0) % row_tiles * M + tl.arange(0, M)
    n = tl.program_id(0) // row_tiles * N + tl.arange(0, N)
    held = n < outputs
    live = m < rows
    x += m.to(tl.int64)[:, None] * inputs
    total = tl.full((N, M), 0, tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, inputs), K):
        weights = read_tile(
            data, scales, zeros, outputs, inputs, n, held, start, BITS, FLOATING, GROUP, N, K
        )
        k = start + tl.arange(0, K)
        values = tl.load(x + k[None, :], live[:, None] & (k < inputs)[None, :], 0.0)
        total = tl.dot(weights.to(DTYPE), tl.trans(values.to(DTYPE)), total, input_precision="ieee")
    y += (part * rows + m).to(tl.int64)[None, :] * outputs + n[:, None]
    tl.store(y, total, held[:, None] & live[None, :])


@triton.jit
def _sum_parts(
    y: tl.tensor, parts: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for _ in tl.static_range(PARTS):
        total += tl.load(parts + at, at < size, 0.0)
        parts += size
    tl.store(y + at, total, at < size)


@triton.jit(do_not_specialize=["tokens", "rows", "first"])
def _embed(
    y: tl.tensor,
    tokens: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """K columns of N tokens' embeddings, rounded to DTYPE and scaled."""
    m = tl.program_id(0) * N + tl.arange(0, N)
    start = tl.program_id(1) * K
    n = tl.load(tokens + m, m < rows, -1) - first
    held = (n >= 0) & (n < outputs)
    tile = read_tile(
        data, scales, zeros, outputs, inputs, n, held, start, BITS, FLOATING, GROUP, N, K
    )
    k = start + tl.arange(0, K)
    y += m.to(tl.int64)[:, None] * inputs + k[None, :]
    tl.store(y, tile.to(DTYPE).to(tl.float32) * scale, (m < rows)[:, None] & (k < inputs)[None, :])

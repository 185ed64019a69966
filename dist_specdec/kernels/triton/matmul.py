"""Products with a matrix, and lookups in one.

The weights are the tensor core's 64-row operand, so any number of rows uses the same instruction.
The inputs are cut into spans by the matrix's shape alone. One kernel sums each span from its first
input to its last, and a second sums the spans in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.triton.launching import BUSY, TYPES, Launch, blocks
from dist_specdec.kernels.triton.matrices import Matrix, read_tile


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _tile(rows: int, matrix: Matrix, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:  # no tensor cores, so the operands must fit in registers
        return Tile(16, 64, matrix.block if matrix.bits else 32, 4, 2)
    if rows <= 32:
        height = 16 if rows <= 16 else 32
        return Tile(height, 64, *((matrix.block, 4, 4) if matrix.bits else (128, 4, 3)))
    if matrix.bits:  # on sm_80, the warps of a squarer tile would each expand the same weights
        return Tile(64, 128, matrix.block, 4, 3)
    return Tile(64 if rows <= 64 else 128, 128, 64, 8, 3)


def _span(matrix: Matrix) -> int:
    """Enough spans for three programs a multiprocessor, or six where they also expand weights."""
    wanted = BUSY * (6 if matrix.bits else 3) // blocks(matrix.outputs, 64)
    spans = max(1, min(wanted, 8, matrix.inputs // 512))
    return blocks(matrix.inputs, spans * 128) * 128


def linear(launch: Launch, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    rows, span = len(x), _span(matrix)
    tile, spans = _tile(rows, matrix, dtype), blocks(matrix.inputs, span)
    if matrix.bits or rows > 16:  # otherwise there is time to round it in the kernel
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
    """Over the first dimension, in order."""
    if len(parts) == 1:
        return parts[0]
    y = parts.new_empty(parts.shape[1:])
    launch(_sum_parts, (blocks(y.numel(), 512),), y, parts, y.numel(), PARTS=len(parts), BLOCK=512)
    return y


def embed(
    launch: Launch, tokens: Tensor, table: Matrix, first: int, scale: float, dtype: torch.dtype
) -> Tensor:
    rows, block = len(tokens), table.block if table.bits else 128
    y = tokens.new_empty(rows, table.inputs, dtype=torch.float32)
    launch(
        _embed,
        (blocks(rows, 16), blocks(table.inputs, block)),
        *(y, tokens, *table.arguments, rows, first, float(scale)),
        **table.constants,
        DTYPE=TYPES[dtype],
        N=16,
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
    # Neighbouring programs share their weights, which so come from memory once.
    row_tiles, part = (rows + M - 1) // M, tl.program_id(1)
    m = tl.program_id(0) % row_tiles * M + tl.arange(0, M)
    n = tl.program_id(0) // row_tiles * N + tl.arange(0, N)
    held, live = n < outputs, m < rows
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
    m, start = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1) * K
    n = tl.load(tokens + m, m < rows, -1) - first
    held = (n >= 0) & (n < outputs)
    tile = read_tile(
        data, scales, zeros, outputs, inputs, n, held, start, BITS, FLOATING, GROUP, N, K
    )
    k = start + tl.arange(0, K)
    y += m.to(tl.int64)[:, None] * inputs + k[None, :]
    tl.store(y, tile.to(DTYPE).to(tl.float32) * scale, (m < rows)[:, None] & (k < inputs)[None, :])

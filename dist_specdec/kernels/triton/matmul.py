"""Matrix products, split along the inputs (split-K), and embedding lookups.

The weights are the tensor core's 64-row operand, so any number of rows uses the same instruction.
One kernel sums each span of the inputs, and a second adds the spans: see `summation`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.triton import summation
from dist_specdec.kernels.triton.launching import FULL_WAVE, TYPES, Launch, blocks
from dist_specdec.kernels.triton.matrices import Matrix, read_tile

_WAVES_PLAIN = 3  # programs wanted for each multiprocessor
_WAVES_QUANTIZED = 6  # more, where they also expand weights
_MAX_WANTED_SPANS = 8  # each one's sums are written and read again
# Of a thread's 255 registers, those for sums that wait to be added.
_STACK_REGISTERS_PLAIN = 128
_STACK_REGISTERS_QUANTIZED = 64  # fewer, or expanding the weights would spill
_ROUNDED_IN_KERNEL_ROWS = 16  # with so few rows of a plain product, the kernel has time to round x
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
    if matrix.bits:  # fewer rows, to leave registers for expanding the weights
        return Tile(rows=64, outputs=128, inputs=matrix.block, warps=8, stages=3)
    return Tile(rows=64 if rows <= 64 else 128, outputs=128, inputs=64, warps=8, stages=3)


def _spans(rows: int, matrix: Matrix, tile: Tile) -> summation.Spans:
    """Enough spans to fill the GPU, and for each one's stack to fit in registers."""
    waves = _WAVES_QUANTIZED if matrix.bits else _WAVES_PLAIN
    tiles = blocks(rows, tile.rows) * blocks(matrix.outputs, tile.outputs)
    wanted = max(1, min(FULL_WAVE * waves // tiles, _MAX_WANTED_SPANS))
    registers = _STACK_REGISTERS_QUANTIZED if matrix.bits else _STACK_REGISTERS_PLAIN
    registers_per_sum = tile.rows * tile.outputs // (32 * tile.warps)
    depth = max(1, registers // registers_per_sum)
    return summation.deal(matrix.sums, wanted, depth, matrix.data.device)


def partial_sums(launch: Launch, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Launch `_multiply` for each span's `[rows, outputs]`, and then add the spans into parts."""
    rows = len(x)
    tile = _tile(rows, matrix, dtype)
    spans = _spans(rows, matrix, tile)
    count = len(spans.additions)
    if matrix.bits or rows > _ROUNDED_IN_KERNEL_ROWS:
        x = x.to(dtype)
    y = x.new_empty(count, rows, matrix.outputs, dtype=torch.float32)
    launch(
        _multiply,
        (blocks(rows, tile.rows) * blocks(matrix.outputs, tile.outputs), count),
        *(y, x, *matrix.arguments, rows, spans.first_leaves, spans.edges, spans.leaves),
        **matrix.constants,
        DTYPE=TYPES[dtype],
        DEPTH=spans.depth,
        M=tile.rows,
        N=tile.outputs,
        K=min(tile.inputs, matrix.sums.grain),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if not any(spans.additions):
        return y
    return summation.add_parts(launch, y, tuple(range(count)), spans.additions)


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
    first_leaves: tl.tensor,
    edges: tl.tensor,
    leaves: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One span's sums for a tile of M rows and N outputs, taking K inputs at a time.

    One loop runs through all the span's leaves, so that loads stay ahead from one to the next.
    """
    # Neighbouring programs share their weights, which so come from memory once.
    row_tiles = (rows + M - 1) // M
    span = tl.program_id(1)
    m = tl.program_id(0) % row_tiles * M + tl.arange(0, M)
    n = tl.program_id(0) // row_tiles * N + tl.arange(0, N)
    held = n < outputs
    live = m < rows
    x += m.to(tl.int64)[:, None] * inputs
    total = tl.full((N, M), 0, tl.float32)
    stack = (total,) * DEPTH  # its top comes first
    leaf = leaves + 2 * tl.load(first_leaves + span)
    leaf_stop, additions = tl.load(leaf), tl.load(leaf + 1)
    for step in range(tl.load(edges + span) // K, (tl.load(edges + span + 1) + K - 1) // K):
        start = step * K
        weights = read_tile(
            data, scales, zeros, outputs, inputs, n, held, start, BITS, FLOATING, GROUP, N, K
        )
        k = start + tl.arange(0, K)
        values = tl.load(x + k[None, :], live[:, None] & (k < inputs)[None, :], 0.0)
        total = tl.dot(weights.to(DTYPE), tl.trans(values.to(DTYPE)), total, input_precision="ieee")
        # Using `total` in the loop also makes Triton wait for the product. Otherwise, on sm_90, the
        # next step could expand its weights into registers that the tensor cores are still reading.
        if start + K >= leaf_stop:
            for done in tl.static_range(DEPTH):
                if done < additions:
                    total = stack[0] + total
                    stack = stack[1:] + (total,)
            stack = (total,) + stack[: DEPTH - 1]
            total = tl.full((N, M), 0, tl.float32)
            leaf += 2
            leaf_stop, additions = tl.load(leaf), tl.load(leaf + 1)
    y += (span * rows + m).to(tl.int64)[None, :] * outputs + n[:, None]
    tl.store(y, stack[0], held[:, None] & live[None, :])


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

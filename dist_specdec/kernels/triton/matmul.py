"""Matrix products, split along the inputs (split-K), and embedding lookups.

The weights are the tensor core's 64-row operand, so any number of rows uses the same instruction.
The kernel sums each span of the inputs, and leaves the spans to be added: see `summation`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.triton import summation
from dist_specdec.kernels.triton.launching import FULL_WAVE, TYPES, Launch, blocks
from dist_specdec.kernels.triton.matrices import Matrix, read_tile
from dist_specdec.kernels.triton.summation import LEAF_FIELDS, read_leaf

_MEMORY_BOUND_ROWS = 32  # up to here, a product takes as long as reading its weights
_NARROW = 8  # inputs an output. Such a matrix, a router, has too few tiles of the usual width
_WAVES_PLAIN = 3  # programs wanted for each multiprocessor
_WAVES_QUANTIZED = 6  # more, where they also expand weights
_MAX_WANTED_SPANS = 8  # each one's sums are written and read again
# Of a thread's 255 registers, those for sums that wait to be added.
_SLOT_REGISTERS_PLAIN = 128
_SLOT_REGISTERS_QUANTIZED = 64  # fewer, or expanding the weights would spill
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
        if rows <= _MEMORY_BOUND_ROWS and matrix.inputs >= _NARROW * matrix.outputs:
            return Tile(rows=16, outputs=16, inputs=inputs, warps=4, stages=4)
        return Tile(rows=16, outputs=64, inputs=inputs, warps=4, stages=2)
    if rows <= _MEMORY_BOUND_ROWS:  # many small programs
        height = 16 if rows <= 16 else 32
        if matrix.bits:
            return Tile(rows=height, outputs=64, inputs=matrix.block, warps=4, stages=4)
        return Tile(rows=height, outputs=64, inputs=128, warps=4, stages=3)
    if matrix.bits:  # fewer rows, to leave registers for expanding the weights
        return Tile(rows=64, outputs=128, inputs=matrix.block, warps=8, stages=3)
    return Tile(rows=64 if rows <= 64 else 128, outputs=128, inputs=64, warps=8, stages=3)


def choose_spans(rows: int, matrix: Matrix, tiles: int, fused: bool) -> summation.Spans:
    """Enough spans to fill the GPU. With many rows, that is one for each part."""
    waves = _WAVES_QUANTIZED if matrix.bits else _WAVES_PLAIN
    wanted = max(1, min(FULL_WAVE * waves // tiles, _MAX_WANTED_SPANS))
    if not fused and rows > _MEMORY_BOUND_ROWS and tiles >= FULL_WAVE:
        wanted = 1  # a kernel to add the spans would cost more than evening out the waves gains
    return summation.deal(matrix.sums, wanted, matrix.data.device)


def _slots_in_registers(matrix: Matrix, tile: Tile) -> int:
    """How many waiting sums a program's registers can hold."""
    registers = _SLOT_REGISTERS_QUANTIZED if matrix.bits else _SLOT_REGISTERS_PLAIN
    registers_per_sum = tile.rows * tile.outputs // (32 * tile.warps)
    return max(1, registers // registers_per_sum)


def tiling(rows: int, matrix: Matrix, dtype: torch.dtype) -> tuple[Tile, dict[str, Any]]:
    """The tile for so many rows, and the constants of a launch whose kernel calls `add_step`."""
    tile = _tile(rows, matrix, dtype)
    return tile, {
        **matrix.constants,
        "DTYPE": TYPES[dtype],
        "M": tile.rows,
        "N": tile.outputs,
        "K": min(tile.inputs, matrix.sums.grain),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def operand(x: Tensor, rows: int, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`, unless a kernel that takes so many rows has the time to round it."""
    return x.to(dtype) if matrix.bits or rows > _ROUNDED_IN_KERNEL_ROWS else x


def multiply(
    launch: Launch, x: Tensor, matrix: Matrix, dtype: torch.dtype, fused: bool
) -> summation.SpanSums:
    """Each span's `[rows, outputs]`, for an `x` in fp32 or in `dtype`.

    `fused` says that the kernel which reads the product will add its spans.
    """
    rows = len(x)
    tile, constants = tiling(rows, matrix, dtype)
    tiles = blocks(rows, tile.rows) * blocks(matrix.outputs, tile.outputs)
    spans = choose_spans(rows, matrix, tiles, fused)
    count = len(spans.additions)
    x = operand(x, rows, matrix, dtype)
    y = x.new_empty(count, rows, matrix.outputs, dtype=torch.float32)
    held = min(spans.slots, _slots_in_registers(matrix, tile))
    parked = spans.slots - held
    scratch = y.new_empty(count, tiles, parked, tile.rows * tile.outputs) if parked else None
    launch(
        _multiply,
        (tiles, count),
        *(y, scratch, x, *matrix.arguments, rows, spans.first_leaves, spans.edges, spans.leaves),
        **constants,
        HELD=held,
        PARKED=parked,
    )
    return summation.SpanSums(y, spans.additions)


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


@triton.jit
def _park(place: tl.tensor, sums: tl.tensor, N: tl.constexpr, M: tl.constexpr) -> None:
    """Store `[N, M]` sums in the order in which sm_90's threads hold them.

    Of a tensor core's 16 x 8 block, a thread has two neighbours in each of two rows, 8 apart. In
    any other order they would pass through shared memory.
    """
    by_thread = tl.permute(tl.reshape(sums, (N // 16, 2, 8, M // 8, 4, 2)), (3, 0, 2, 4, 1, 5))
    tl.store(place + tl.arange(0, N * M), tl.reshape(by_thread, (N * M,)))


@triton.jit
def _fetch(place: tl.tensor, N: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """Load what `_park` stored."""
    by_thread = tl.reshape(tl.load(place + tl.arange(0, N * M)), (M // 8, N // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(by_thread, (1, 4, 2, 0, 3, 5)), (N, M))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    y: tl.tensor,
    scratch: tl.tensor,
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
    HELD: tl.constexpr,
    PARKED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One span's sums for a tile of M rows and N outputs."""
    # Neighbouring programs share their weights, which so come from memory once.
    row_tiles = (rows + M - 1) // M
    span = tl.program_id(1)
    m = tl.program_id(0) % row_tiles * M + tl.arange(0, M)
    n = tl.program_id(0) // row_tiles * N + tl.arange(0, N)
    live = m < rows
    x += m.to(tl.int64)[:, None] * inputs
    if PARKED:
        scratch += (span * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (PARKED * N * M)
    total = sum_span(
        scratch, x, live, data, scales, zeros, outputs, inputs, n,
        first_leaves + span, edges + span, leaves,
        BITS, FLOATING, GROUP, DTYPE, HELD, PARKED, M, N, K,
    )  # fmt: skip
    y += (span * rows + m).to(tl.int64)[None, :] * outputs + n[:, None]
    tl.store(y, total, (n < outputs)[:, None] & live[None, :])


@triton.jit
def sum_span(
    scratch: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    n: tl.tensor,
    first_leaf: tl.tensor,
    edges: tl.tensor,
    leaves: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    HELD: tl.constexpr,
    PARKED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """A span's `[N, M]` sums. `first_leaf` and `edges` point at its entries in `Spans`.

    One loop runs through all the span's leaves, so that loads stay ahead from one to the next. Of
    the slots for waiting sums, the first HELD are registers, and the other PARKED are in `scratch`.
    """
    total = tl.full((N, M), 0, tl.float32)
    waiting = (total,) * HELD
    leaf = leaves + LEAF_FIELDS * tl.load(first_leaf)
    leaf_stop, added, slot = read_leaf(leaf)
    for step in range(tl.load(edges) // K, (tl.load(edges + 1) + K - 1) // K):
        start = step * K
        total = add_step(
            total, x, live, data, scales, zeros, outputs, inputs, n, start,
            BITS, FLOATING, GROUP, DTYPE, N, K,
        )  # fmt: skip
        if start + K >= leaf_stop:
            for each in tl.static_range(HELD):
                if added & (1 << each):
                    total = waiting[each] + total
            if PARKED:
                # The barriers of the steps in between order a store and its load. One written
                # here would keep Triton from loading ahead.
                for each in tl.static_range(PARKED):
                    if added & (1 << (HELD + each)):
                        total = _fetch(scratch + each * N * M, N, M) + total
                if slot >= HELD:
                    _park(scratch + (slot - HELD) * (N * M), total, N, M)
            # Slot 0 is free after every leaf. Carrying `total` over in it, unconditionally, makes
            # Triton wait for each step's product. Otherwise, on sm_90, the next step could expand
            # its weights into registers that the tensor cores are still reading.
            waiting = (total,) + waiting[1:]
            for each in tl.static_range(1, HELD):
                if slot == each:
                    waiting = waiting[:each] + (total,) + waiting[each + 1 :]
            total = tl.full((N, M), 0, tl.float32)
            leaf += LEAF_FIELDS
            leaf_stop, added, slot = read_leaf(leaf)
    return waiting[0]


@triton.jit
def add_step(
    total: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    n: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """`total` `[N, M]`, plus the product over K inputs from `start`, for the outputs `n`.

    `x` is `[M, 1]` pointers to rows, of which only the `live` ones are read.
    """
    weights = read_tile(
        data, scales, zeros, outputs, inputs, n, n < outputs, start, BITS, FLOATING, GROUP, N, K
    )
    k = start + tl.arange(0, K)
    values = tl.load(x + k[None, :], live[:, None] & (k < inputs)[None, :], 0.0)
    return tl.dot(weights.to(DTYPE), tl.trans(values.to(DTYPE)), total, input_precision="ieee")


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

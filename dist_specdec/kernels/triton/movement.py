"""Kernels that compute nothing: they move rows and cached keys, and read the GPU's clock."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.launching import Launch, blocks

_WORDS_AT_ONCE = 1024  # that one program copies
_ENTRIES_AT_ONCE = 512  # of each row's K and V, that one program moves for a whole path


def copy_rows(
    launch: Launch,
    target: Tensor,
    source: Tensor,
    target_rows: Tensor | None,
    source_rows: Tensor | None,
) -> None:
    rows = len(source if source_rows is None else source_rows)
    width = source.shape[1] if source.ndim == 2 else 1
    if not rows * width:
        return
    columns = 1 if source.ndim == 1 else _WORDS_AT_ONCE
    together = _WORDS_AT_ONCE // columns
    launch(
        _copy_rows,
        (blocks(rows, together), blocks(width, columns)),
        *(target.view(torch.int32), source.view(torch.int32), target_rows, source_rows),
        *(rows, width, target.stride(0), source.stride(0)),
        M=together,
        N=columns,
    )


def keep_paths(launch: Launch, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
    dim = kv.pool.shape[3] // PAGE
    width = kv.pool.shape[1] * kv.pool.shape[2] * dim
    launch(
        _keep_paths,
        (len(paths), layers, blocks(width, _ENTRIES_AT_ONCE)),
        *(float8.as_bytes(kv.pool), kv.table, batch.positions, batch.places, batch.slots, paths),
        *(width, kv.pool.stride(0), kv.table.stride(0)),
        DIM=dim,
        PAGE=PAGE,
        DEPTH=MAX_CHAIN,
        N=_ENTRIES_AT_ONCE,
    )


def read_clock(launch: Launch, device: torch.device) -> Tensor:
    microseconds = torch.empty(2, dtype=torch.int32, device=device)
    launch(_read_clock, (1,), microseconds, num_warps=1)
    return microseconds


@triton.jit(do_not_specialize=["target_rows", "source_rows", "rows"])
def _copy_rows(
    target: tl.tensor,
    source: tl.tensor,
    target_rows: tl.tensor,
    source_rows: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    target_stride: tl.tensor,
    source_stride: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """N columns of M rows. A list of rows that is None stands for 0, 1, ..."""
    index = tl.program_id(0) * M + tl.arange(0, M)
    written = index if target_rows is None else tl.load(target_rows + index, index < rows, -1)
    read = index if source_rows is None else tl.load(source_rows + index, index < rows, -1)
    column = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    inside = ((index < rows) & (written >= 0) & (read >= 0))[:, None] & (column < width)
    words = tl.load(source + read.to(tl.int64)[:, None] * source_stride + column, inside)
    tl.store(target + written.to(tl.int64)[:, None] * target_stride + column, words, inside)


@triton.jit(do_not_specialize=["positions", "places", "slots", "paths", "table_stride"])
def _keep_paths(
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    paths: tl.tensor,
    width: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DEPTH: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Move one sequence's accepted drafts in one layer: N of the `width` entries that each has."""
    row = tl.load(paths + tl.program_id(0) * (1 + DEPTH) + 1 + tl.arange(0, DEPTH))[:, None]
    position = tl.load(positions + row, row >= 0, 0)
    place = tl.load(places + row, row >= 0, 0)
    moves = place != position
    pages = table + tl.load(slots + row, moves, 0) * table_stride
    source = (tl.load(pages + place // PAGE, moves, 0) + tl.program_id(1)).to(tl.int64)
    target = (tl.load(pages + position // PAGE, moves, 0) + tl.program_id(1)).to(tl.int64)
    column = (tl.program_id(2) * N + tl.arange(0, N))[None, :]
    pool += column // DIM * (PAGE * DIM) + column % DIM
    inside = moves & (column < width)
    entries = tl.load(pool + source * page_stride + place % PAGE * DIM, inside)
    tl.debug_barrier()  # all read before any writes: one row's position may be another's place
    tl.store(pool + target * page_stride + position % PAGE * DIM, entries, inside)


@triton.jit
def _read_clock(microseconds: tl.tensor) -> None:
    """The time modulo 2^31, and a zero: a GPU's waits in collectives are not measured."""
    tl.store(microseconds, ((globaltimer() // 1000) & 0x7FFFFFFF).to(tl.int32))
    tl.store(microseconds + 1, 0)

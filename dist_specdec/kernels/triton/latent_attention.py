"""Attention over the paged latent cache, split along the keys into `lanes`.

A tile is some (row, head) pairs. They share each read of the cache, and one read serves as key and
as value. A row gets the same bits in any tile, for the reasons that `attention` gives.

A *run* is the rows of a tile that can share their reads: those of one sequence. A row that has a
path, or the indexer's choice of keys, is a run of its own. Chosen keys are summed as if they stood
side by side from position 0 on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.latent import LatentHeads
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.attention import choose_tile, path_arguments, sharers
from dist_specdec.kernels.triton.lanes import NO_PEAK, Lanes, blocks_before, keys_of, weigh
from dist_specdec.kernels.triton.latent_entries import offsets_of, places_of
from dist_specdec.kernels.triton.launching import TYPES, Launch, blocks, dot_width

# These two set the order of sums. A lane leaves 2 KiB for each of up to 128 heads, which is what
# 256 keys take in the cache, so shorter spans would write more than they read.
_SPAN = 256
_LANES = 32  # with four tiles of heads, enough for one row to fill a GPU


def attend(
    launch: Launch,
    queries: Tensor,
    chosen: Tensor | None,
    heads: LatentHeads,
    kv: PagedKv,
    batch: Batch,
    dtype: torch.dtype,
    shared_bytes: int,
) -> Tensor:
    """Launch `_attend_entries` and then merge the lanes, for as many rows as scratch holds."""
    shape, count = heads.shape, heads.count
    y = queries.new_empty(len(queries), count * shape.rank, dtype=dtype)
    keys = kv.table.shape[1] * PAGE
    if chosen is not None:
        keys = min(keys, chosen.shape[1])
    lanes = Lanes(y, count, _LANES, _SPAN, keys)
    tile = choose_tile(dot_width(shape.rank), dtype, shared_bytes)
    for start, rows in lanes.turns():
        positions = batch.positions[start:]
        tiles = blocks(rows * count, tile.queries)
        for_lanes = sharers(lanes.used, tiles)
        for_runs = sharers(min(rows, blocks(tile.queries, count)), tiles * for_lanes)
        launch(
            _attend_entries,
            (tiles, for_lanes, for_runs),
            *(lanes.sums, lanes.totals, queries[start:], float8.as_bytes(kv.pool), kv.table),
            *(kv.pool.stride(0), kv.table.stride(0), positions, batch.slots[start:]),
            *(rows, count, lanes.used, None if chosen is None else chosen[start:]),
            *path_arguments(batch, start),
            **lanes.constants,
            ROPE=shape.rope_dim,
            WIDTH=shape.width,
            CHOSEN=0 if chosen is None else chosen.shape[1],
            DTYPE=TYPES[dtype],
            M=tile.queries,
            N=tile.keys,
            D=dot_width(shape.rank),
            R=dot_width(shape.rope_dim),
            num_warps=tile.warps,
            num_stages=tile.stages_with(lookups=(chosen is not None) + batch.branches),
            enable_fp_fusion=False,  # so that each of a thread's rows is rounded alike
        )
        lanes.merge(launch, y[start : start + rows], positions, positions)
    return y


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "positions",
        "slots",
        "rows",
        "heads",
        "used",
        "chosen",
        "anchors",
        "paths",
        "path_stride",
    ]
)
def _attend_entries(
    sums: tl.tensor,
    totals: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    chosen: tl.tensor,
    anchors: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    ROPE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """An online softmax along each lane, for a tile of M pairs and N keys at a time.

    The lanes are dealt to the programs along the second axis, and the runs along the third. DIM is
    the latent's width. D and R are DIM and ROPE padded.
    """
    pair = tl.program_id(0) * M + tl.arange(0, M)
    row = pair // heads
    live = row < rows
    newest = tl.load(positions + row, live, -1)
    begins = live & (tl.arange(0, M) > 0) & (pair % heads == 0)  # another run, perhaps
    if chosen is not None:
        newest = tl.minimum(newest, CHOSEN - 1)
    else:
        differs = tl.load(slots + row, begins, 0) != tl.load(slots + row - 1, begins, 0)
        if paths is not None:
            for back in tl.static_range(2):
                anchor = tl.load(anchors + row - back, begins, 0)
                differs |= anchor < tl.load(positions + row - back, begins, 0)
        begins &= differs
    run = tl.where(live, tl.cumsum(begins.to(tl.int32), 0), -1)
    d, r = tl.arange(0, D)[None, :], tl.arange(0, R)[None, :]
    queries += pair[:, None] * (DIM + ROPE)

    for index in range(tl.program_id(2), tl.max(run, 0) + 1, tl.num_programs(2)):
        in_run = run == index
        high = tl.max(tl.where(in_run, newest, -1), 0)
        last_row = tl.max(tl.where(in_run & (newest == high), row, 0), 0)
        pages = table + tl.load(slots + last_row) * table_stride
        lanes = tl.minimum(used, high // SPAN + 1)  # that hold any of its keys
        wanted = in_run[:, None] & (tl.program_id(1) < lanes)
        absorbed = tl.load(queries + d, wanted & (d < DIM), 0.0).to(DTYPE)
        rotary = tl.load(queries + DIM + r, wanted & (r < ROPE), 0.0).to(DTYPE)
        for lane in range(tl.program_id(1), lanes, tl.num_programs(1)):
            peak = tl.full((M,), NO_PEAK, tl.float32)
            total = tl.full((M,), 0, tl.float32)
            mixed = tl.full((M, D), 0, tl.float32)
            for step in range(blocks_before((high + N) // N, lane, SPAN // N, LANES)):
                key = keys_of(step, lane, SPAN, LANES, N)
                stored = key <= high  # the rest may be stale, and is never read
                position = key
                if chosen is not None:
                    position = tl.load(chosen + last_row.to(tl.int64) * CHOSEN + key, stored, 0)
                place = places_of(position, stored, last_row, anchors, paths, path_stride)
                entries = pool + offsets_of(place, stored, pages, page_stride, WIDTH)[:, None]
                latents = float8.read(entries + d, stored[:, None] & (d < DIM), DTYPE)
                rope_keys = float8.read(entries + DIM + r, stored[:, None] & (r < ROPE), DTYPE)
                scores = tl.dot(rotary, tl.trans(rope_keys), input_precision="ieee")
                scores = tl.dot(absorbed, tl.trans(latents), scores, input_precision="ieee")
                seen = key[None, :] <= newest[:, None]
                peak, total, weights, decay = weigh(scores, seen, peak, total)
                mixed *= decay[:, None]
                mixed = tl.dot(weights.to(DTYPE), latents, mixed, input_precision="ieee")
            part = pair * used + lane
            tl.store(sums + part[:, None] * DIM + d, mixed, in_run[:, None] & (d < DIM))
            tl.store(totals + 2 * part, peak, in_run)
            tl.store(totals + 2 * part + 1, total, in_run)

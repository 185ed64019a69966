"""Paged attention for ragged rows, split along the keys as in flash-decoding.

One kernel runs a softmax along each of the `lanes`, and a second merges them. Tiles have one shape
for any number of rows, and a block of keys that a row cannot see leaves its sums as they were, so a
row gets the same bits whichever rows or heads share its tile. The lanes follow from the whole
layer's shape, and a rank's count of heads is no constant, so every TP degree runs the same code.

In a branching batch, a block that holds a key on a row's path differs from row to row. So each such
row takes its last one or two blocks alone, gathered by position, and continues its sums with them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.lanes import (
    NO_PEAK,
    NO_WINDOW,
    Lanes,
    blocks_before,
    keys_of,
    weigh,
)
from dist_specdec.kernels.triton.launching import FULL_WAVE, TYPES, Launch, blocks, dot_width

_DEEP_PIPELINE_BYTES = 163 << 10  # of shared memory, for five stages of the widest heads
_SPAN = 128  # consecutive keys that go to one lane
_MAX_PROGRAMS = 2048  # beyond this, programs that find no work cost more than the rest gain


class Tile(NamedTuple):
    """What one program takes at a time, and the warps and pipeline stages that it runs with."""

    queries: int  # (row, query head) pairs
    keys: int
    warps: int
    stages: int

    def stages_with(self, lookups: int) -> int:
        """The stages that load as far ahead, where a key's address takes so many more loads."""
        return 1 + (self.stages - 1) // 2 * (2 + lookups)


def choose_tile(dim: int, dtype: torch.dtype, shared_bytes: int) -> Tile:
    """The tile for a head size, which never depends on the number of rows.

    Wider heads take more warps, and fewer keys or stages, to fit registers and shared memory. The
    stages only load ahead, and change no bit.
    """
    if dtype == torch.float32:
        if dim <= 128:
            return Tile(queries=16, keys=32, warps=4, stages=1)
        return Tile(queries=16, keys=16, warps=8, stages=1)
    if dim <= 256:
        return Tile(queries=32, keys=32, warps=4, stages=5)
    stages = 5 if shared_bytes >= _DEEP_PIPELINE_BYTES else 3
    return Tile(queries=32, keys=32, warps=8, stages=stages)


def sharers(parts: int, programs: int) -> int:
    """How many programs should share the `parts` of each one's work, of so many `programs`."""
    return max(1, min(parts, _MAX_PROGRAMS // programs))


def path_arguments(batch: Batch, start: int) -> tuple[Tensor | int | None, ...]:
    """A kernel's `anchors`, `paths` and `path_stride`, for the rows from `start` on."""
    if not batch.branches:
        return None, None, None
    return batch.anchors[start:], batch.paths[:, start:], batch.paths.stride(0)


def attend(
    launch: Launch,
    queries: Tensor,
    heads: Heads,
    kv: PagedKv,
    batch: Batch,
    dtype: torch.dtype,
    exact: bool,
    shared_bytes: int,
    rounded: bool,
) -> Tensor:
    """Launch `_attend_lane` and then merge the lanes, for as many rows at once as scratch holds.

    `shared_bytes` is the shared memory that a program may have. The result is in `dtype` if it is
    to be `rounded`, and otherwise in fp32.
    """
    y = queries.new_empty(queries.shape, dtype=dtype if rounded else torch.float32)
    count = len(heads.queries)
    dim = heads.shape.head_dim
    if not count:
        return y
    window = heads.shape.window or NO_WINDOW
    padded = dot_width(dim)
    # Enough for one row to fill a GPU, but no more than a window's spans. The lanes set the order
    # of sums, so `exact` counts the whole layer's heads and not this rank's.
    kv_heads = heads.shape.kv_heads if exact else len(heads.kv)
    wanted = min(blocks(FULL_WAVE, kv_heads), blocks(window, _SPAN) + 1)
    lanes = Lanes(y, count, wanted, _SPAN, kv.table.shape[1] * PAGE, window)
    used = lanes.used
    tile = choose_tile(padded, dtype, shared_bytes)
    for start, rows in lanes.turns():
        reach = batch.positions[start:], batch.horizons[start:]
        tiles = blocks(rows * min(heads.group, count), tile.queries)
        # A tile may hold several sequences, which that many programs can share.
        most_runs = min(rows, blocks(tile.queries, min(heads.group, count)))
        launch(
            _attend_lane,
            (tiles, len(heads.kv) * used, sharers(most_runs, tiles * len(heads.kv) * used)),
            *(lanes.sums, lanes.totals, queries[start:], float8.as_bytes(kv.pool), kv.table),
            *reach,
            *(batch.slots[start:], rows, count, used, kv.pool.stride(0), kv.table.stride(0)),
            heads.queries.start - heads.kv.start * heads.group,
            *path_arguments(batch, start),
            **lanes.constants,
            WINDOW=window,
            GROUP=heads.group,
            PAGE=PAGE,
            DTYPE=TYPES[dtype],
            M=tile.queries,
            N=tile.keys,
            D=padded,
            PATH_STAGES=tile.stages_with(lookups=1),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,  # so that each of a thread's rows is rounded alike
        )
        lanes.merge(launch, y[start : start + rows], *reach)
    return y


@triton.jit
def _add_block(
    q: tl.tensor,
    pool: tl.tensor,
    at: tl.tensor,
    stored: tl.tensor,
    key: tl.tensor,
    oldest: tl.tensor,
    newest: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: `peak`, `total` and `mixed` after another block of keys.

    `key` has the block's positions. Those that are `stored` lie `at` these offsets in the pool.
    Each query sees the positions from its `oldest` to its `newest`.
    """
    d = tl.arange(0, q.shape[1])
    wanted = stored[:, None] & (d < DIM)[None, :]
    keys = float8.read(pool + at[:, None] + d[None, :], wanted, q.dtype)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    seen = (key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None])
    higher, total, weights, decay = weigh(scores, seen, peak, total)
    values = float8.read(pool + at[:, None] + d[None, :] + PAGE * DIM, wanted, q.dtype)
    mixed *= decay[:, None]
    return higher, total, tl.dot(weights.to(q.dtype), values, mixed, input_precision="ieee")


@triton.jit(
    do_not_specialize=[
        "positions",
        "horizons",
        "slots",
        "rows",
        "heads",
        "used",
        "table_stride",
        "skip",
        "anchors",
        "paths",
        "path_stride",
    ]
)
def _attend_lane(
    sums: tl.tensor,
    totals: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    skip: tl.tensor,
    anchors: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    PATH_STAGES: tl.constexpr,
) -> None:
    """An online softmax over one lane's keys, for one tile.

    A tile is M of the (row, query head) pairs that read one KV head. The sequences in it are dealt
    to the programs along the last axis. Other ranks have the first `skip` query heads of the first
    KV head. N is the keys in a block, and D is DIM padded. `paths` is None unless the batch
    branches.
    """
    kv_head, lane = tl.program_id(1) // used, tl.program_id(1) % used
    first_head = tl.maximum(kv_head * GROUP - skip, 0)
    readers = tl.minimum((kv_head + 1) * GROUP - skip, heads) - first_head
    pair = tl.program_id(0) * M + tl.arange(0, M)
    row = pair // readers
    live = pair < rows * readers
    entry = row * heads + first_head + pair % readers
    slot = tl.load(slots + row, live, 0)
    oldest = tl.maximum(tl.load(positions + row, live, 0) - WINDOW + 1, 0)
    newest = tl.load(horizons + row, live, -1)
    if paths is not None:
        own_anchor = tl.load(anchors + row, live, -1)
        has_path = own_anchor < newest
        # Such a row shares only the blocks that end by its anchor.
        newest = tl.where(has_path, (own_anchor + 1) // N * N - 1, newest)
    follows = live & (tl.arange(0, M) > 0)
    begins = follows & (tl.load(slots + (pair - 1) // readers, follows, 0) != slot)
    sequence = tl.where(live, tl.cumsum(begins.to(tl.int32), 0), -1)
    d = tl.arange(0, D)
    pool += kv_head * (2 * PAGE * DIM)

    for index in range(tl.program_id(2), tl.max(sequence, 0) + 1, tl.num_programs(2)):
        in_sequence = sequence == index
        low = tl.min(tl.where(in_sequence, oldest, 1 << 30), 0)
        high = tl.max(tl.where(in_sequence, newest, -1), 0)
        pages = table + tl.max(tl.where(in_sequence, slot, 0), 0) * table_stride
        first = blocks_before(low // N, lane, SPAN // N, LANES)
        stop = blocks_before((high + N) // N, lane, SPAN // N, LANES)
        has_keys = first < stop
        if paths is not None:
            branching = in_sequence & has_path
            anchor = tl.max(tl.where(branching, own_anchor, -1), 0)
            deepest = tl.max(tl.load(positions + row, branching, -1), 0)
            first_row = tl.min(tl.where(branching, row, rows), 0)
            path_rows = tl.max(tl.where(branching, row + 1 - first_row, 0), 0)
            first_own = blocks_before((anchor + 1) // N, lane, SPAN // N, LANES)
            own_blocks = blocks_before((deepest + N) // N, lane, SPAN // N, LANES) - first_own
            has_keys |= own_blocks > 0
        if has_keys:
            cells = in_sequence[:, None] & (d < DIM)[None, :]
            q = tl.load(queries + entry[:, None] * DIM + d[None, :], cells, 0.0).to(DTYPE)
            peak = tl.full((M,), NO_PEAK, tl.float32)
            total = tl.full((M,), 0, tl.float32)
            mixed = tl.full((M, D), 0, tl.float32)
            for step in range(first, stop):
                key = keys_of(step, lane, SPAN, LANES, N)
                stored = (key >= low) & (key <= high)  # the rest may be stale, and is never read
                page = tl.load(pages + key // PAGE, stored, 0)
                at = page.to(tl.int64) * page_stride + tl.arange(0, N) % PAGE * DIM
                peak, total, mixed = _add_block(
                    q, pool, at, stored, key, oldest, newest, peak, total, mixed, DIM, PAGE
                )
            if paths is not None and own_blocks > 0:
                for turn in tl.range(own_blocks * path_rows, num_stages=PATH_STAGES):
                    key = keys_of(first_own + turn // path_rows, lane, SPAN, LANES, N)
                    taker = first_row + turn % path_rows
                    position = tl.load(positions + taker)
                    on_path = (key > anchor) & (key <= deepest)
                    place = tl.load(paths + (key - anchor - 1) * path_stride + taker, on_path, 0)
                    place = tl.where(on_path, place, key)
                    stored = (key > position - WINDOW) & (key <= position)
                    page = tl.load(pages + place // PAGE, stored, 0)
                    at = page.to(tl.int64) * page_stride + place % PAGE * DIM
                    takes = branching & (row == taker)
                    last = tl.where(takes, position, -1)
                    peak, total, taken = _add_block(
                        q, pool, at, stored, key, oldest, last, peak, total, mixed, DIM, PAGE
                    )
                    # The other rows' weights are 0, but would pass on a NaN from this branch.
                    mixed = tl.where(takes[:, None], taken, mixed)
            part = entry * used + lane
            tl.store(sums + part[:, None] * DIM + d[None, :], mixed, cells)
            tl.store(totals + 2 * part, peak, in_sequence)
            tl.store(totals + 2 * part + 1, total, in_sequence)

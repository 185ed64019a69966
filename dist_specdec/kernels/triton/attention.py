"""Paged attention for ragged rows, split along the keys as in flash-decoding.

Keys are cut into spans at fixed positions, and the spans dealt in turn to a fixed number of lanes.
One kernel runs a softmax along each lane, and a second merges a row's lanes. Tiles have one shape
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
from dist_specdec.kernels.triton.launching import FULL_WAVE, TYPES, Launch, blocks, power_of_two

# For the lanes' sums; more rows than fit are taken in turns. At TP 1, it holds 2,048 rows of
# gemma4-31B's sliding layers and 256 of its global ones.
SCRATCH_BYTES = 512 << 20
_DEEP_PIPELINE_BYTES = 163 << 10  # of shared memory, for five stages of the widest heads
_SPAN = 128  # consecutive keys that go to one lane
_MAX_PROGRAMS = 2048  # beyond this, programs that find no work cost more than the rest gain
_MERGED_SUMS = 8192  # sums that one program merges
_MAX_MERGED_HEADS = 32  # the most (row, query head) pairs that those sums may belong to
_MIN_DOT_WIDTH = 16  # `tl.dot` takes nothing narrower
_NO_WINDOW = 1 << 30


class Tile(NamedTuple):
    """What one program takes at a time, and the warps and pipeline stages that it runs with."""

    queries: int  # (row, query head) pairs
    keys: int
    warps: int
    stages: int

    @property
    def path_stages(self) -> int:
        """The stages that load as far ahead along paths, where an address takes one more load."""
        return 1 + (self.stages - 1) // 2 * 3


def _tile(dim: int, dtype: torch.dtype, shared_bytes: int) -> Tile:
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
    """Launch `_attend_lane` and then `_merge_lanes`, for as many rows at once as scratch holds.

    `shared_bytes` is the shared memory that a program may have. The result is in `dtype` if it is
    to be `rounded`, and otherwise in fp32.
    """
    y = queries.new_empty(queries.shape, dtype=dtype if rounded else torch.float32)
    count = len(heads.queries)
    dim = heads.shape.head_dim
    if not count:
        return y
    window = heads.shape.window or _NO_WINDOW
    padded = max(_MIN_DOT_WIDTH, power_of_two(dim))
    # Enough for one row to fill a GPU, but no more than a window's spans. The lanes set the order
    # of sums, so `exact` counts the whole layer's heads and not this rank's.
    kv_heads = heads.shape.kv_heads if exact else len(heads.kv)
    lanes = min(blocks(FULL_WAVE, kv_heads), blocks(window, _SPAN) + 1)
    tile = _tile(padded, dtype, shared_bytes)
    used = min(lanes, blocks(kv.table.shape[1] * PAGE, _SPAN))  # the others are past every key
    step = max(1, min(len(y), SCRATCH_BYTES // (4 * used * count * dim)))
    sums = queries.new_empty(step * count, used, dim)  # each lane's weighted values
    totals = queries.new_empty(
        step * count, used, 2
    )  # its greatest score, and the sum of its weights
    shared = {"DIM": dim, "WINDOW": window, "SPAN": _SPAN, "LANES": lanes}
    all_lanes = power_of_two(lanes)
    columns = min(padded, _MERGED_SUMS // all_lanes)
    merged = min(_MERGED_SUMS // (all_lanes * columns), _MAX_MERGED_HEADS)
    for start in range(0, len(y), step):
        rows = min(step, len(y) - start)
        reach = batch.positions[start:], batch.horizons[start:]
        branches: tuple[Tensor | int | None, ...] = None, None, None
        if batch.branches:
            branches = batch.anchors[start:], batch.paths[:, start:], batch.paths.stride(0)
        tiles = blocks(rows * min(heads.group, count), tile.queries)
        # A tile may hold several sequences, which that many programs can share.
        most_runs = min(rows, blocks(tile.queries, min(heads.group, count)))
        sharers = max(1, min(most_runs, _MAX_PROGRAMS // (tiles * len(heads.kv) * used)))
        launch(
            _attend_lane,
            (tiles, len(heads.kv) * used, sharers),
            *(sums, totals, queries[start:], float8.as_bytes(kv.pool), kv.table, *reach),
            *(batch.slots[start:], rows, count, used, kv.pool.stride(0), kv.table.stride(0)),
            heads.queries.start - heads.kv.start * heads.group,
            *branches,
            **shared,
            GROUP=heads.group,
            PAGE=PAGE,
            DTYPE=TYPES[dtype],
            M=tile.queries,
            N=tile.keys,
            D=padded,
            PATH_STAGES=tile.path_stages,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,  # so that each of a thread's rows is rounded alike
        )
        launch(
            _merge_lanes,
            (blocks(rows * count, merged), blocks(dim, columns)),
            *(y[start:], sums, totals, *reach, rows, count, used),
            **shared,
            M=merged,
            L=all_lanes,
            D=columns,
            enable_fp_fusion=False,
        )
    return y


@triton.jit
def _blocks_before(
    block: tl.tensor, lane: tl.tensor, RUN: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """How many of a lane's blocks come before `block`, when they are dealt `RUN` at a time."""
    last_deal = block % (RUN * LANES) - lane * RUN
    return block // (RUN * LANES) * RUN + tl.minimum(tl.maximum(last_deal, 0), RUN)


@triton.jit
def _keys_of(
    block: tl.tensor, lane: tl.tensor, SPAN: tl.constexpr, LANES: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """The positions of the N keys in one of a lane's blocks, which are numbered from 0."""
    span = block // (SPAN // N) * LANES + lane
    return span * SPAN + block % (SPAN // N) * N + tl.arange(0, N)


@triton.jit
def _read(pointers: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load cache entries as DTYPE, with zeros where they are not `wanted`."""
    entries = tl.load(pointers, wanted, 0.0)
    if entries.dtype == tl.uint8:
        entries = float8.decode(entries.to(tl.int32) << 24)
    return entries.to(DTYPE)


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
    keys = _read(pool + at[:, None] + d[None, :], wanted, q.dtype)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    seen = (key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None])
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp(scores - higher[:, None])
    decay = tl.exp(peak - higher)
    total = total * decay + tl.sum(weights, 1)
    values = _read(pool + at[:, None] + d[None, :] + PAGE * DIM, wanted, q.dtype)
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
        first = _blocks_before(low // N, lane, SPAN // N, LANES)
        stop = _blocks_before((high + N) // N, lane, SPAN // N, LANES)
        has_keys = first < stop
        if paths is not None:
            branching = in_sequence & has_path
            anchor = tl.max(tl.where(branching, own_anchor, -1), 0)
            deepest = tl.max(tl.load(positions + row, branching, -1), 0)
            first_row = tl.min(tl.where(branching, row, rows), 0)
            path_rows = tl.max(tl.where(branching, row + 1 - first_row, 0), 0)
            first_own = _blocks_before((anchor + 1) // N, lane, SPAN // N, LANES)
            own_blocks = _blocks_before((deepest + N) // N, lane, SPAN // N, LANES) - first_own
            has_keys |= own_blocks > 0
        if has_keys:
            cells = in_sequence[:, None] & (d < DIM)[None, :]
            q = tl.load(queries + entry[:, None] * DIM + d[None, :], cells, 0.0).to(DTYPE)
            peak = tl.full((M,), -1e30, tl.float32)  # finite, so that nothing seen is not a NaN
            total = tl.full((M,), 0, tl.float32)
            mixed = tl.full((M, D), 0, tl.float32)
            for step in range(first, stop):
                key = _keys_of(step, lane, SPAN, LANES, N)
                stored = (key >= low) & (key <= high)  # the rest may be stale, and is never read
                page = tl.load(pages + key // PAGE, stored, 0)
                at = page.to(tl.int64) * page_stride + tl.arange(0, N) % PAGE * DIM
                peak, total, mixed = _add_block(
                    q, pool, at, stored, key, oldest, newest, peak, total, mixed, DIM, PAGE
                )
            if paths is not None and own_blocks > 0:
                for turn in tl.range(own_blocks * path_rows, num_stages=PATH_STAGES):
                    key = _keys_of(first_own + turn // path_rows, lane, SPAN, LANES, N)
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


@triton.jit(do_not_specialize=["positions", "horizons", "rows", "heads", "used"])
def _merge_lanes(
    y: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    M: tl.constexpr,
    L: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Merge the lanes' partial softmaxes, for M (row, query head) pairs and D of their columns.

    It reads only the lanes that hold some of a row's own keys. The others may be unwritten. L is
    LANES padded.
    """
    entry = tl.program_id(0) * M + tl.arange(0, M)
    d = tl.program_id(1) * D + tl.arange(0, D)
    live = entry < rows * heads
    lane = tl.arange(0, L)[None, :]
    oldest = tl.maximum(tl.load(positions + entry // heads, live, 0) - WINDOW + 1, 0)[:, None]
    newest = tl.load(horizons + entry // heads, live, -1)[:, None]
    first_span = oldest // SPAN + (lane + LANES - oldest // SPAN % LANES) % LANES
    held = (lane < used) & (tl.maximum(first_span * SPAN, oldest) <= newest)
    part = entry[:, None] * used + lane
    peaks = tl.load(totals + 2 * part, held, -1e30)
    weights = tl.exp(peaks - tl.max(peaks, 1)[:, None])
    total = tl.sum(weights * tl.load(totals + 2 * part + 1, held, 0.0), 1)
    wanted = held[:, :, None] & (d < DIM)[None, None, :]
    mixed = tl.load(sums + part[:, :, None] * DIM + d[None, None, :], wanted, 0.0)
    mixed = tl.sum(mixed * weights[:, :, None], 1) / tl.maximum(total, 1e-30)[:, None]
    tl.store(y + entry[:, None] * DIM + d[None, :], mixed, live[:, None] & (d < DIM)[None, :])

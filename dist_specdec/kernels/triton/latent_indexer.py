"""DeepSeek-V3.2's indexer: one kernel scores every key, and a second finds each row's best.

A score and its position make a sort key, so no two tie. Nothing is sorted: the best are those that
reach a threshold, which is found by bisection, and they stay in the order of their positions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.triton import float8, lanes
from dist_specdec.kernels.triton.attention import path_arguments, sharers
from dist_specdec.kernels.triton.keys import LEAST_KEY, key_index, sort_key
from dist_specdec.kernels.triton.latent_entries import load_rotated, offsets_of, places_of
from dist_specdec.kernels.triton.launching import TYPES, Launch, blocks, dot_width, power_of_two

# Keys that a program scores at a time. Without tensor cores, the operands must fit in registers.
_KEYS = {torch.bfloat16: 64, torch.float32: 16}
_SORT_KEYS_PER_WARP = 256
_MAX_WARPS = 16


def select(
    launch: Launch,
    queries: Tensor,
    weights: Tensor,
    rotation: Tensor,
    shape: LatentShape,
    kv: PagedKv,
    batch: Batch,
    dtype: torch.dtype,
) -> Tensor:
    """Launch `_score_keys` and then `_choose_keys`, for as many rows at once as scratch holds."""
    indexer = shape.indexer
    assert indexer
    room = kv.table.shape[1] * PAGE  # the host does not know the sequences' lengths
    step = max(1, min(len(batch), lanes.SCRATCH_BYTES // (torch.int64.itemsize * room)))
    sort_keys = queries.new_empty(step, room, dtype=torch.int64)
    chosen = queries.new_empty(len(batch), indexer.chosen, dtype=torch.int32)
    block = 2 * power_of_two(indexer.chosen)
    for start in range(0, len(batch), step):
        rows = min(step, len(batch) - start)
        positions = batch.positions[start:]
        launch(
            _score_keys,
            (rows, sharers(blocks(room, _KEYS[dtype]), rows)),
            *(sort_keys, room, queries[start:], weights[start:], rotation[start:]),
            *(float8.as_bytes(kv.pool), kv.table, kv.pool.stride(0), kv.table.stride(0)),
            *(positions, batch.slots[start:], *path_arguments(batch, start)),
            HEADS=indexer.heads,
            DIM=indexer.head_dim,
            ROPE=shape.rope_dim,
            WIDTH=shape.width,
            CHOSEN=indexer.chosen,
            DTYPE=TYPES[dtype],
            H=dot_width(indexer.heads),
            N=_KEYS[dtype],
            D=dot_width(indexer.head_dim),
            enable_fp_fusion=False,
        )
        launch(
            _choose_keys,
            (rows,),
            *(chosen[start:], sort_keys, room, positions),
            CHOSEN=indexer.chosen,
            BLOCK=block,
            num_warps=min(max(block // _SORT_KEYS_PER_WARP, 1), _MAX_WARPS),
        )
    return chosen


@triton.jit(
    do_not_specialize=[
        "queries",
        "weights",
        "rotation",
        "table_stride",
        "positions",
        "slots",
        "anchors",
        "paths",
        "path_stride",
    ]
)
def _score_keys(
    sort_keys: tl.tensor,
    room: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    rotation: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    anchors: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    DTYPE: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """One row's sort keys, N at a time. The blocks are dealt to the programs on the second axis.

    A row that has no more than CHOSEN keys needs none. H and D are HEADS and DIM padded.
    """
    row = tl.program_id(0).to(tl.int64)
    newest = tl.load(positions + row)
    if (newest >= CHOSEN) & (tl.program_id(1) * N <= newest):
        head, d = tl.arange(0, H), tl.arange(0, D)[None, :]
        starts = queries + (row * HEADS + head[:, None]) * DIM
        inside = (head < HEADS)[:, None] & (d < DIM)
        angles = rotation + row * ROPE + 0 * head[:, None]
        rotated = load_rotated(starts, angles, d, inside, ROPE, False).to(DTYPE)
        head_weights = tl.load(weights + row * HEADS + head, head < HEADS, 0.0)[None, :]
        pages = table + tl.load(slots + row) * table_stride
        for first in range(tl.program_id(1) * N, newest + 1, tl.num_programs(1) * N):
            position = first + tl.arange(0, N)
            stored = position <= newest
            place = places_of(position, stored, row, anchors, paths, path_stride)
            entries = pool + offsets_of(place, stored, pages, page_stride, WIDTH)[:, None]
            keys = float8.read(entries + (WIDTH - DIM) + d, stored[:, None] & (d < DIM), DTYPE)
            products = tl.dot(keys, tl.trans(rotated), input_precision="ieee")
            scores = tl.sum(tl.maximum(products, 0.0) * head_weights, 1)
            tl.store(sort_keys + row * room + position, sort_key(scores, position), stored)


@triton.jit
def _block_at(
    keys: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The block that starts at `first`, of a list of so many sort keys."""
    index = first + tl.arange(0, BLOCK)
    return tl.load(keys + index, index < count, LEAST_KEY)


@triton.jit
def _threshold(
    leading: tl.tensor, keys: tl.tensor, count: tl.tensor, CHOSEN: tl.constexpr
) -> tl.tensor:
    """A value that exactly CHOSEN of `count` sort keys reach, found from the top bit down.

    `leading` is their first block, which so stays in registers.
    """
    BLOCK: tl.constexpr = leading.shape[0]
    threshold = tl.full((), LEAST_KEY, tl.int64)
    bit = tl.full((), 63, tl.int64)
    while bit >= 0:
        trial = threshold ^ (tl.full((), 1, tl.int64) << bit)  # clears the sign, or sets a bit
        reach = (leading >= trial).to(tl.int32)
        for first in range(BLOCK, count, BLOCK):
            reach += (_block_at(keys, first, count, BLOCK) >= trial).to(tl.int32)
        reached = tl.sum(reach, 0)
        threshold = tl.where(reached >= CHOSEN, trial, threshold)
        bit = tl.where(reached == CHOSEN, -1, bit - 1)
    return threshold


@triton.jit
def _keep(
    kept: tl.tensor, keys: tl.tensor, count: tl.tensor, threshold: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """List the sort keys that reach a threshold, in their order, and return how many do.

    `kept` may be `keys`. If it is int32, it gets their positions.
    """
    written = tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        block = _block_at(keys, first, count, BLOCK)
        reaches = (block >= threshold).to(tl.int32)
        index = written + tl.cumsum(reaches, 0) - 1
        written += tl.sum(reaches, 0)
        tl.debug_barrier()  # all have read this block before any writes over it
        if kept.dtype.element_ty == tl.int32:
            tl.store(kept + index, key_index(block), reaches > 0)
        else:
            tl.store(kept + index, block, reaches > 0)
    tl.debug_barrier()  # and all see what the others wrote
    return written


@triton.jit(do_not_specialize=["chosen", "positions"])
def _choose_keys(
    chosen: tl.tensor,
    sort_keys: tl.tensor,
    room: tl.tensor,
    positions: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The positions of one row's CHOSEN greatest sort keys, which it overwrites.

    A bisection over a long row would read it dozens of times. So it is read twice, to make a short
    list. The greatest key in each column of its blocks is a real key, so at least CHOSEN keys reach
    the threshold of those. With BLOCK at twice CHOSEN, about 1.4 times as many do.
    """
    row = tl.program_id(0).to(tl.int64)
    chosen += row * CHOSEN
    sort_keys += row * room
    count = tl.load(positions + row) + 1
    if count <= CHOSEN:
        every = tl.arange(0, BLOCK)
        tl.store(chosen + every, every, every < CHOSEN)
    else:
        if count > BLOCK:
            peaks = _block_at(sort_keys, 0, count, BLOCK)
            for first in range(BLOCK, count, BLOCK):
                peaks = tl.maximum(peaks, _block_at(sort_keys, first, count, BLOCK))
            least = _threshold(peaks, sort_keys, BLOCK, CHOSEN)
            count = _keep(sort_keys, sort_keys, count, least, BLOCK)
        threshold = _threshold(_block_at(sort_keys, 0, count, BLOCK), sort_keys, count, CHOSEN)
        _keep(chosen, sort_keys, count, threshold, BLOCK)

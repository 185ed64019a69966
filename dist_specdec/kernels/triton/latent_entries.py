"""The entries of latent attention's cache: their RoPE, where they lie, and writing them."""

import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config import caches
from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.latent import EPS, IndexKeys
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.launching import Launch, power_of_two
from dist_specdec.kernels.triton.norms import shrinkage, sum_in_pairs

_PAGE = tl.constexpr(caches.PAGE)
_EPS = tl.constexpr(EPS)


def store(
    launch: Launch,
    compressed: Tensor,
    norm: Tensor,
    index: IndexKeys | None,
    rotation: Tensor,
    shape: LatentShape,
    kv: PagedKv,
    batch: Batch,
) -> None:
    index_dim = shape.indexer.head_dim if shape.indexer else 0
    launch(
        _store_entry,
        (len(batch),),
        *(float8.as_bytes(kv.pool), kv.table, kv.pool.stride(0), kv.table.stride(0)),
        *(batch.places, batch.slots, compressed, norm, rotation, *(index or (None, None, None))),
        RANK=shape.rank,
        ROPE=shape.rope_dim,
        INDEX=index_dim,
        INTERLEAVED=shape.interleaved,
        C=power_of_two(shape.rank),
        R=power_of_two(shape.rope_dim),
        X=power_of_two(max(index_dim, 1)),
        enable_fp_fusion=False,
    )


@triton.jit
def places_of(
    position: tl.tensor,
    wanted: tl.tensor,
    row: tl.tensor,
    anchors: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
) -> tl.tensor:
    """Where the keys are stored that one row sees at these positions."""
    if paths is not None:
        depth = position - tl.load(anchors + row) - 1
        on_path = wanted & (depth >= 0)
        position = tl.where(
            on_path, tl.load(paths + depth * path_stride + row, on_path, 0), position
        )
    return position


@triton.jit
def offsets_of(
    place: tl.tensor,
    wanted: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The int64 offsets in the pool of a sequence's entries. `pages` is its row of the table."""
    page = tl.load(pages + place // _PAGE, wanted, 0)
    return page.to(tl.int64) * page_stride + place % _PAGE * WIDTH


@triton.jit
def rope_sources(
    column: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns that RoPE makes each of these from: its own value's, and its partner's.

    Columns from ROPE on stay as they are.
    """
    pair, is_high = column % (ROPE // 2), column // (ROPE // 2) % 2
    if INTERLEAVED:
        own, partner = 2 * pair + is_high, 2 * pair + 1 - is_high
    else:
        own, partner = column, pair + (1 - is_high) * (ROPE // 2)
    return tl.where(column < ROPE, own, column), partner


@triton.jit
def turn(
    own: tl.tensor,
    partner: tl.tensor,
    angles: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    ROPE: tl.constexpr,
) -> tl.tensor:
    """RoPE, from the values at `rope_sources`. `angles` points to their row's `cos | sin`."""
    angles += column % (ROPE // 2)
    cos = tl.load(angles, live & (column < ROPE), 1.0)
    sin = tl.load(angles + ROPE // 2, live & (column < ROPE), 0.0)
    return own * cos + partner * tl.where(column < ROPE // 2, -sin, sin)


@triton.jit
def load_rotated(
    x: tl.tensor,
    angles: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Some columns of the heads that start at `x`, after RoPE on their first ROPE values."""
    own, partner = rope_sources(column, ROPE, INTERLEAVED)
    own_values = tl.load(x + own, wanted, 0.0)
    partner_values = tl.load(x + partner, wanted & (column < ROPE), 0.0)
    return turn(own_values, partner_values, angles, column, wanted, ROPE)


@triton.jit
def _write(pointers: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        values = float8.encode(values)
    tl.store(pointers, values, wanted)


@triton.jit
def _index_key(
    key: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    angles: tl.tensor,
    column: tl.tensor,
    ROPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """One row's key for the indexer, after its LayerNorm and RoPE: `[1, columns]`."""
    inside = column < INDEX
    values = tl.load(key + column, inside, 0.0)
    mean = sum_in_pairs(values) / INDEX
    values = tl.where(inside, values - mean, 0.0)
    shrink = shrinkage(values * values, INDEX, _EPS)
    own = values * shrink * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    _, other = rope_sources(column, ROPE, False)
    partner = (tl.load(key + other) - mean) * shrink * tl.load(weight + other)
    return turn(own, partner + tl.load(bias + other), angles, column, inside, ROPE)


@triton.jit(do_not_specialize=["table_stride", "places", "slots"])
def _store_entry(
    pool: tl.tensor,
    table: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    compressed: tl.tensor,
    norm: tl.tensor,
    rotation: tl.tensor,
    index_keys: tl.tensor,
    index_weight: tl.tensor,
    index_bias: tl.tensor,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    INDEX: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    C: tl.constexpr,
    R: tl.constexpr,
    X: tl.constexpr,
) -> None:
    """Write one row's entry. Its parts are RANK, ROPE and INDEX wide, or padded, C, R and X."""
    row = tl.program_id(0).to(tl.int64)
    pages = table + tl.load(slots + row) * table_stride
    pool += offsets_of(tl.load(places + row), True, pages, page_stride, RANK + ROPE + INDEX)
    compressed += row * (RANK + ROPE)
    angles = rotation + row * ROPE

    c = tl.arange(0, C)[None, :]
    latent = tl.load(compressed + c, c < RANK, 0.0)
    latent = latent * shrinkage(latent * latent, RANK, _EPS) * tl.load(norm + c, c < RANK, 0.0)
    _write(pool + c, latent, c < RANK)
    r = tl.arange(0, R)
    key = load_rotated(compressed + RANK, angles, r, r < ROPE, ROPE, INTERLEAVED)
    _write(pool + RANK + r, key, r < ROPE)
    if index_keys is not None:
        x = tl.arange(0, X)[None, :]
        index_keys += row * INDEX
        index_key = _index_key(index_keys, index_weight, index_bias, angles, x, ROPE, INDEX)
        _write(pool + RANK + ROPE + x, index_key, x < INDEX)

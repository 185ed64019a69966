"""RoPE's angles, and the one kernel that norms and rotates heads and writes K and V."""

import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.launching import Launch, blocks, power_of_two
from dist_specdec.kernels.triton.norms import shrinkage
from dist_specdec.kernels.triton.summation import SpanSums, load_sum

_PAIRS_AT_ONCE = 512  # rotated by one program, which so takes several narrow heads


def rotation(launch: Launch, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    rows = len(positions)
    pairs = len(frequencies)
    y = frequencies.new_empty(rows, 2 * pairs)
    block = power_of_two(pairs)
    launch(_rotation, (rows,), y, positions, frequencies, pairs, float(scale), BLOCK=block)
    return y


def store_kv(
    launch: Launch, qkv: SpanSums, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
) -> Tensor:
    shape = heads.shape
    spans, additions = qkv
    _, rows, width = spans.shape
    queries = spans.new_empty(rows, len(heads.queries) * shape.head_dim)
    half = power_of_two(shape.head_dim // 2)
    together = max(1, _PAIRS_AT_ONCE // half)
    launch(
        _store_kv,
        (blocks(rows * (len(heads.queries) + 2 * len(heads.kv)), together),),
        *(queries, spans, rotation, heads.q_norm, heads.k_norm, float8.as_bytes(kv.pool), kv.table),
        *(batch.places, batch.slots, rows, width, kv.pool.stride(0), kv.table.stride(0)),
        *(len(heads.queries), len(heads.kv), float(heads.eps), float(shape.scale)),
        ADDITIONS=additions,
        DIM=shape.head_dim,
        PAGE=PAGE,
        HEAD_NORMS=shape.head_norms,
        VALUE_NORM=shape.value_norm,
        VALUES_FROM_KEYS=shape.values_from_keys,
        HEADS=together,
        HALF=half,
        enable_fp_fusion=False,  # so that all heads, of any number of spans, are rounded alike
    )
    return queries


@triton.jit(do_not_specialize=["positions"])
def _rotation(
    y: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    pairs: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One row's scaled cosines, then its sines."""
    row = tl.program_id(0)
    pair = tl.arange(0, BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < pairs)
    angle = angle.to(tl.float64)  # which has no fast approximation that fails on large angles
    y += row * 2 * pairs + pair
    tl.store(y, (tl.cos(angle) * scale).to(tl.float32), pair < pairs)
    tl.store(y + pairs, (tl.sin(angle) * scale).to(tl.float32), pair < pairs)


@triton.jit(do_not_specialize=["places", "slots", "rows", "table_stride", "q_heads", "kv_heads"])
def _store_kv(
    queries: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    q_heads: tl.tensor,
    kv_heads: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    ADDITIONS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_NORMS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    VALUES_FROM_KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Norm and rotate `HEADS` of the batch's heads, and write them as queries or to the cache.

    `qkv` is a product's spans. The heads run q, k, v within each row. HALF is half of DIM, padded.
    """
    entry = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None]
    row, head = (entry // (q_heads + 2 * kv_heads)).to(tl.int64), entry % (q_heads + 2 * kv_heads)
    is_query, is_value = head < q_heads, head >= q_heads + kv_heads
    pair = tl.arange(0, HALF)[None, :]
    inside = (row < rows) & (pair < DIM // 2)

    as_key = tl.where(is_value, head - kv_heads, head)
    qkv += row * width + (as_key if VALUES_FROM_KEYS else head) * DIM + pair
    stride = tl.cast(rows, tl.int64) * width
    low = load_sum(qkv, stride, inside, ADDITIONS)
    high = load_sum(qkv + DIM // 2, stride, inside, ADDITIONS)
    if HEAD_NORMS or VALUE_NORM:
        shrink = shrinkage(low * low + high * high, DIM, eps)
        if not HEAD_NORMS:
            shrink = tl.where(is_value, shrink, 1.0)
        if not VALUE_NORM:
            shrink = tl.where(is_value, 1.0, shrink)
        low, high = low * shrink, high * shrink
    if HEAD_NORMS and q_norm is not None:
        low *= tl.load(q_norm + pair + 0 * head, inside & is_query, 1.0)
        high *= tl.load(q_norm + DIM // 2 + pair + 0 * head, inside & is_query, 1.0)
    if HEAD_NORMS and k_norm is not None:
        is_key = ~(is_query | is_value)
        low *= tl.load(k_norm + pair + 0 * head, inside & is_key, 1.0)
        high *= tl.load(k_norm + DIM // 2 + pair + 0 * head, inside & is_key, 1.0)
    cos = tl.load(rotation + row * DIM + pair, inside & ~is_value, 1.0)
    sin = tl.load(rotation + row * DIM + DIM // 2 + pair, inside & ~is_value, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    queries += (row * q_heads + head) * DIM + pair
    tl.store(queries, low * scale, inside & is_query)
    tl.store(queries + DIM // 2, high * scale, inside & is_query)

    cached = (row < rows) & ~is_query
    place, slot = tl.load(places + row, cached), tl.load(slots + row, cached)
    page = tl.load(table + slot * table_stride + place // PAGE, cached)
    plane = 2 * (as_key - q_heads) + is_value.to(tl.int32)
    pool += page.to(tl.int64) * page_stride + (plane * PAGE + place % PAGE) * DIM + pair
    if pool.dtype.element_ty == tl.uint8:
        low, high = float8.encode(low), float8.encode(high)
    tl.store(pool, low, inside & ~is_query)
    tl.store(pool + DIM // 2, high, inside & ~is_query)

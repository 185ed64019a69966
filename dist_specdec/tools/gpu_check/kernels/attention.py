"""Checks of the kernels that write and read the KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv
from dist_specdec.tools.gpu_check.kernels.comparison import (
    BF16,
    FP8,
    FP32,
    expect_close,
    expect_same,
    reference,
)
from dist_specdec.tools.gpu_check.kernels.fused import random_product


def _batch(runs: Sequence[tuple[int, range]]) -> Tensor:
    """A `Batch`'s data, from each sequence's slot and positions."""
    return torch.tensor([(0, at, slot) for slot, run in runs for at in run]).T.int().contiguous()


def _poisoned(heads: Heads, dtype: torch.dtype, slots: int, length: int) -> PagedKv:
    """A cache of shuffled pages that are full of NaN, so that a stray read shows."""
    pages = slots * pages_for(length)
    size = pages, len(heads.kv), 2, PAGE * heads.shape.head_dim
    table = torch.randperm(pages).int().view(slots, -1)
    return PagedKv(torch.full(size, torch.nan).to(dtype), table)


def storing(kernels: Kernels, heads: Heads, pool: torch.dtype) -> None:
    """Check `store_kv`: whole, row by row, from spans, with queries alone, and with K, V alone."""
    shape = heads.shape
    data = _batch([(1, range(14, 19)), (0, range(31, 33))])
    if shape.head_norms:
        heads = replace(heads, q_norm=torch.rand(shape.head_dim), k_norm=torch.rand(shape.head_dim))
    rotation = reference(kernels).rotation(data[1], torch.rand(shape.head_dim // 2), 1.0)
    projections = 1 if shape.values_from_keys else 2
    width = (len(heads.queries) + len(heads.kv) * projections) * shape.head_dim
    qkv, products = random_product(7, width)
    q, entries = (
        x.contiguous() for x in qkv.tensor_split([len(heads.queries) * shape.head_dim], 1)
    )
    blank = _poisoned(heads, pool, 2, 40)

    def run(backend: Kernels, x: Tensor, share: Heads, size: int = 7) -> tuple[Tensor, Tensor]:
        kv = replace(blank, pool=blank.pool.clone())
        parts = zip(x.split(size), rotation.split(size), data.split(size, 1), strict=True)
        queries = [backend.store_kv(x, angles, share, kv, Batch(rows)) for x, angles, rows in parts]
        return torch.cat(queries), kv.pool.float().nan_to_num(999)

    queries, stored = run(kernels, qkv, heads)
    exact_queries, exact_stored = run(reference(kernels), qkv, heads)
    expect_close(queries, exact_queries, 5e-6)
    step = torch.finfo(pool).eps  # a value near a tie may round the other way
    expect_close(stored, exact_stored, 2**-9 if pool == FP8 else 5e-6, step)
    for found, whole in zip(run(kernels, qkv, heads, 1), (queries, stored), strict=True):
        expect_same(found, whole, "in a row alone")
    for product in products:
        kv = replace(blank, pool=blank.pool.clone())
        fused = kernels.sum_and_store_kv(product, rotation, heads, kv, Batch(data))
        expect_same(fused, queries, f"from {len(product.spans)} spans")
        expect_same(kv.pool.float().nan_to_num(999), stored, f"from {len(product.spans)} spans")
    only_queries, untouched = run(kernels, q, replace(heads, kv=range(0)))
    expect_close(only_queries, exact_queries, 5e-6)
    expect_same(untouched, torch.full_like(untouched, 999), "in a pool that is only read")
    only_stored = run(kernels, entries, replace(heads, queries=range(0)))[1]
    expect_close(only_stored, exact_stored, 2**-9 if pool == FP8 else 5e-6, step)


def float8_rounding(kernels: Kernels) -> None:
    """Check rounding to float8: every value, every tie and its neighbours, and beyond the range."""
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (steps + torch.cat([steps[1:], torch.tensor([480.0])])) / 2
    beyond = torch.tensor([1e-20, 500, 1e9, 3e38])
    values = torch.cat([steps, ties, ties * (1 - 2**-23), ties * (1 + 2**-23), beyond])
    values = torch.stack([values, -values])
    shape = AttentionShape(heads=1, kv_heads=1, head_dim=512, rope=Rope(()), scale=1.0)
    heads = Heads(shape, queries=range(0), kv=range(1), q_norm=None, k_norm=None, eps=0)
    kv = _poisoned(heads, FP8, 1, 2)
    no_rotation = (torch.arange(512) < 256).float().repeat(2, 1)
    kernels.store_kv(values.repeat(1, 2), no_rotation, heads, kv, Batch(_batch([(0, range(2))])))
    stored = kv.pool.float().view(2, PAGE, 512)[:, :2]
    expect_same(stored, values.clamp(-448, 448).to(FP8).float().expand(2, -1, -1), "from torch's")


def _filled(heads: Heads, dtype: torch.dtype, runs: Sequence[tuple[int, range]]) -> PagedKv:
    """A cache that holds only what the queries at `runs` may read, and maps no page before that."""
    kv = _poisoned(heads, FP32, len(runs), max(run.stop for _, run in runs) + 200)
    rows = kv.pool.unflatten(-1, (PAGE, -1))
    for slot, run in runs:
        first = max(0, run.start - (heads.shape.window or run.stop) + 1)
        at = torch.arange(first, run.stop)
        entries = torch.randn(len(at), len(heads.kv), 2, heads.shape.head_dim)
        rows[kv.table[slot, at // PAGE], :, :, at % PAGE] = entries
        kv.table[slot, : first // PAGE] = kv.table[slot, -1]
    return replace(kv, pool=kv.pool.to(dtype))


def _attend_and_compare(
    kernels: Kernels, heads: Heads, kv: PagedKv, data: Tensor
) -> tuple[Tensor, Tensor]:
    """Check attention for random queries against the reference. Returns them and the result."""
    dim = heads.shape.head_dim
    queries = torch.randn(data.shape[1], len(heads.queries) * dim) * 2 / dim**0.5
    found = kernels.attend(queries, heads, kv, Batch(data))
    rounded = queries.to(kernels.dtype).float()
    wide = replace(kv, pool=kv.pool.float())
    exact = reference(kernels).attend(rounded, heads, wide, Batch(data))
    # The softmax's weights are rounded to the engine's dtype, and multiply values of up to 5.
    expect_close(found, exact, 1e-2 if kernels.dtype == BF16 else 2e-5)
    error = (found - exact).norm() / exact.norm()
    allowed = 3e-3 if kernels.dtype == BF16 else 1e-5
    if not error < allowed:
        raise AssertionError(f"the error is {error:.3g} of the whole, where {allowed} is allowed")
    return queries, found


def attending(
    kernels: Kernels, heads: Heads, pool: torch.dtype, lengths: Sequence[int], chunk: int
) -> None:
    """Check attention, and that a few rows alone give the same bits.

    The batch is a prefill chunk at the end of each of two sequences, and then a third's newest row.
    """
    counts = chunk, chunk, 1
    runs = [(2 - i, range(length - counts[i], length)) for i, length in enumerate(lengths)]
    kv = _filled(heads, pool, runs)
    data = _batch(runs)
    queries, whole = _attend_and_compare(kernels, heads, kv, data)
    operand = kernels.attend_and_round(queries, heads, kv, Batch(data))
    expect_close(operand, whole, 1e-6, torch.finfo(kernels.dtype).eps)
    for start, stop in (0, 1), (3, 7), (chunk - 1, chunk + 2), (2 * chunk - 1, 2 * chunk + 1):
        few = Batch(data[:, start:stop])
        found = kernels.attend_and_round(queries[start:stop], heads, kv, few)
        expect_same(found, operand[start:stop], f"among {stop - start} rows")


def horizons(kernels: Kernels, heads: Heads) -> None:
    """Check attention for rows that see past their own positions, or stop short of them."""
    runs = [(0, range(250, 260))]
    kv = _filled(heads, FP32, runs)
    data = _batch(runs)
    for horizons in torch.full((10,), 259), torch.arange(249, 259):  # a block; a row behind
        _attend_and_compare(kernels, heads, kv, torch.cat([data, horizons.int()[None]]))

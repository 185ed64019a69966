"""Checks of latent attention's kernels: against the reference, and for the same bits."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import AttentionShape, LatentShape
from dist_specdec.kernels.batch import Batch, branching_row
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.kernels.latent import IndexKeys, LatentHeads
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.rank.self_check.latent import check_indexer
from dist_specdec.tools.gpu_check.kernels.branches import Tree, random_paths
from dist_specdec.tools.gpu_check.kernels.comparison import (
    BF16,
    FP8,
    expect_close,
    expect_same,
    reference,
)
from dist_specdec.tools.gpu_check.kernels.matrices import random_matrix


def _shape(layer: AttentionShape) -> LatentShape:
    assert layer.latent
    return layer.latent


def _heads(layer: AttentionShape, count: int, matrix: object = None) -> LatentHeads:
    return LatentHeads(_shape(layer), count, layer.head_dim, layer.scale, matrix)


def _last_heads(x: Tensor, layer: AttentionShape, count: int) -> Tensor:
    """The last so many heads of `[rows, heads x width]`, as the last rank has them."""
    return x.unflatten(1, (layer.heads, -1))[:, -count:].flatten(1).contiguous()


def _rotation(kernels: Kernels, shape: LatentShape, batch: Batch) -> Tensor:
    return reference(kernels).rotation(batch.positions, torch.rand(shape.rope_dim // 2), 1.1)


def _rows(batch: Batch, rows: slice | list[int]) -> Batch:
    return Batch(batch.data[:, rows].contiguous())


def _cache(shape: LatentShape, dtype: torch.dtype, lengths: Sequence[int]) -> PagedKv:
    """Shuffled pages with so many random entries in each slot, and then NaN to show stray reads."""
    entries = torch.randn(len(lengths), (pages_for(max(lengths)) + 2) * PAGE, shape.width)
    for slot, length in enumerate(lengths):
        entries[slot, length:] = torch.nan
    pages = entries.view(-1, PAGE, shape.width)
    order = torch.randperm(len(pages))
    return PagedKv(pages[order].to(dtype), order.argsort().int().view(len(lengths), -1))


def storing(kernels: Kernels, layer: AttentionShape, pool: torch.dtype) -> None:
    """Check `store` for a sequence that crosses a page, and for two siblings in a tree."""
    shape = _shape(layer)
    fields = [branching_row(0, 1, at, []) for at in range(14, 17)]
    fields += [branching_row(0, 0, 30, [place]) for place in (31, 32)]
    batch = Batch(torch.tensor(fields, dtype=torch.int32).T.contiguous())
    compressed = 3 * torch.randn(len(batch), shape.rank + shape.rope_dim)
    index = None
    if shape.indexer:
        dim = shape.indexer.head_dim
        index = IndexKeys(1 + 3 * torch.randn(len(batch), dim), torch.rand(dim), torch.randn(dim))
    inputs = compressed, torch.rand(shape.rank), index, _rotation(kernels, shape, batch)
    blank = _cache(shape, pool, [31, 14])

    def stored(backend: Kernels) -> Tensor:
        kv = replace(blank, pool=blank.pool.clone())
        backend.latent.store(*inputs, shape, kv, batch)
        return kv.pool.float().nan_to_num(999)

    step = torch.finfo(pool).eps  # a value near a tie may round the other way
    expect_close(stored(kernels), stored(reference(kernels)), 2**-9 if pool == FP8 else 5e-6, step)


def products(kernels: Kernels, layer: AttentionShape, kind: str, rows: int) -> None:
    """Check `absorb` and `expand` with a matrix of this kind, and one row's last head alone."""
    shape, dtype = _shape(layer), kernels.dtype
    height = shape.nope_dim + layer.head_dim
    weight = random_matrix(kind, (layer.heads * height, shape.rank), dtype)
    rounded = (weight.expand() if isinstance(weight, Quantized) else weight).to(dtype)
    batch = Batch.of_runs([(0, 3 * shape.growth_period - 2, [0] * rows)], kernels.device)
    rotation = _rotation(kernels, shape, batch)
    queries, mixed = (
        torch.randn(rows, layer.heads * width).to(dtype).float()
        for width in (shape.nope_dim + shape.rope_dim, shape.rank)
    )

    def run(backend: Kernels, matrix: Tensor | Quantized, first: int) -> tuple[Tensor, Tensor]:
        heads = _heads(layer, len(matrix) // height, backend.latent.pack(matrix))
        own = [_last_heads(x[first:], layer, heads.count) for x in (queries, mixed)]
        few = _rows(batch, slice(first, None))
        absorbed = backend.latent.absorb(own[0], rotation[first:], heads, few)
        return absorbed, backend.latent.expand(own[1], heads)

    results = run(kernels, weight, 0), run(reference(kernels), rounded, 0)
    for found, exact, alone in zip(*results, run(kernels, weight[-height:], rows - 1), strict=True):
        expect_close(found, exact, 5e-5, torch.finfo(dtype).eps)
        expect_same(alone, _last_heads(found[-1:], layer, 1), "in a row's head alone")


def choosing(kernels: Kernels, layer: AttentionShape, pool: torch.dtype, keys: int) -> None:
    """Check `select` among so many keys, and where all of their scores tie or are NaN."""
    shape = _shape(layer)
    assert shape.indexer
    heads, dim, count = shape.indexer.heads, shape.indexer.head_dim, shape.indexer.chosen
    with torch.device("cpu"):  # where a start's checks draw their values
        check_indexer(kernels, layer, pool, _allowed_error(kernels), keys)
    batch = Batch.of_runs([(0, keys - 2, [0, 0])], kernels.device)
    weights = torch.tensor([[0.0], [torch.nan]]).repeat(1, heads)
    inputs = torch.randn(2, heads * dim), weights, _rotation(kernels, shape, batch)
    tied, spoiled = kernels.latent.select(*inputs, shape, _cache(shape, pool, [keys]), batch)
    expect_same(tied, torch.arange(count, dtype=torch.int32), "from the earliest of equal keys")
    if not (spoiled[0] >= 0 and spoiled[-1] < keys and (spoiled.diff() > 0).all()):
        raise AssertionError("scores of NaN do not give distinct positions of the row's own")


def _allowed_error(kernels: Kernels) -> float:
    """As a share of the result's length. Both the softmax's weights and the result are rounded."""
    return 5e-3 if kernels.dtype == BF16 else 1e-5


class _Queries:
    """Random inputs of attention and of its indexer, for each row of a batch."""

    def __init__(self, kernels: Kernels, layer: AttentionShape, batch: Batch) -> None:
        self._kernels = kernels
        self._layer = layer
        self._shape = shape = _shape(layer)
        width = shape.rank + shape.rope_dim
        queries = torch.randn(len(batch), layer.heads * width) * 2 / width**0.5
        self._queries = queries.to(kernels.dtype)
        self._for_indexer: list[Tensor] = []
        if indexer := shape.indexer:
            widths = indexer.heads * indexer.head_dim, indexer.heads
            self._for_indexer += [torch.randn(len(batch), width) for width in widths]
            self._for_indexer.append(_rotation(kernels, shape, batch))

    def _chosen(self, rows: slice | list[int], kv: PagedKv, batch: Batch) -> Tensor | None:
        if not self._for_indexer:
            return None
        queries, weights, rotation = (x[rows].clone() for x in self._for_indexer)
        return self._kernels.latent.select(queries, weights, rotation, self._shape, kv, batch)

    def attend(self, rows: slice | list[int], kv: PagedKv, batch: Batch, heads: int = 0) -> Tensor:
        """Attention for a batch that has the inputs of these `rows`: all heads, or the last few."""
        share = _heads(self._layer, heads or self._layer.heads)
        queries = _last_heads(self._queries[rows], self._layer, share.count)
        return self._kernels.latent.attend(queries, self._chosen(rows, kv, batch), share, kv, batch)

    def attend_and_compare(self, kv: PagedKv, batch: Batch) -> Tensor:
        """Attention for all rows. The reference is given the same choice of keys."""
        found = self.attend(slice(None), kv, batch)
        chosen, heads = self._chosen(slice(None), kv, batch), _heads(self._layer, self._layer.heads)
        exact = reference(self._kernels).latent.attend(
            self._queries.float(), chosen, heads, kv, batch
        )
        error = ((found - exact).norm(dim=1) / exact.norm(dim=1)).max()
        if not error < (allowed := _allowed_error(self._kernels)):
            raise AssertionError(f"a row is off by {error:.3g} of it, where {allowed} is allowed")
        return found


def attending(
    kernels: Kernels, layer: AttentionShape, pool: torch.dtype, lengths: Sequence[int], chunk: int
) -> None:
    """Check attention, and that a few rows of a few heads alone give the same bits.

    The batch is a prefill chunk at the end of each of two sequences, and then a third's newest row.
    """
    counts = chunk, chunk, 1
    runs = [(2 - i, length - counts[i], [0] * counts[i]) for i, length in enumerate(lengths)]
    batch = Batch.of_runs(runs, kernels.device)
    kv = _cache(_shape(layer), pool, lengths[::-1])
    queries = _Queries(kernels, layer, batch)
    whole = queries.attend_and_compare(kv, batch)
    for rows, degree in (slice(1), 1), (slice(chunk - 1, chunk + 2), 3), (slice(-2, None), 8):
        heads = max(1, layer.heads // degree)
        found = queries.attend(rows, kv, _rows(batch, rows), heads)
        when = f"among {len(found)} rows and {heads} heads"
        expect_same(found, _last_heads(whole[rows], layer, heads), when)


def branching(kernels: Kernels, layer: AttentionShape, pool: torch.dtype, tree: Tree) -> None:
    """Check a tree, and that its deepest path has the same bits once `keep_paths` made it a chain.

    The batch ends in padding.
    """
    drafts = random_paths(tree, random.Random(0))
    fields = [branching_row(0, 1, tree.anchor - back, []) for back in range(tree.ordinary)][::-1]
    fields += [branching_row(0, 1, tree.anchor, path) for path in drafts]
    fields += [branching_row(0, 0, 0, [])] * 2
    batch = Batch(torch.tensor(fields, dtype=torch.int32).T.contiguous())
    kv = _cache(_shape(layer), pool, [1, tree.anchor + 1 + tree.drafts])
    queries = _Queries(kernels, layer, batch)
    whole = queries.attend_and_compare(kv, batch)

    root = tree.ordinary - 1
    rows = [root, *(root + place - tree.anchor for place in max(drafts, key=len))]
    paths = torch.tensor([[*rows, *[-1] * (1 + MAX_CHAIN - len(rows))]], dtype=torch.int32)
    kernels.latent.keep_paths(kv, 1, batch, paths)
    chain = queries.attend(rows, kv, _rows(batch.causal(), rows))
    expect_same(chain, whole[rows], "between a tree and a chain")


def far_pages(kernels: Kernels, layer: AttentionShape) -> None:
    """Check that entries which lie past 2^31 in the pool give the bits that its first ones do."""
    shape = _shape(layer)
    assert shape.indexer
    length, dim = 2 * shape.indexer.chosen, shape.indexer.head_dim
    near = _cache(shape, FP8, [length - 1])
    skipped = 2**31 // near.pool.stride(0) + 1  # pages, which are never touched
    pool = near.pool.new_empty(skipped + len(near.pool), PAGE, shape.width)
    pool[skipped:] = near.pool
    batch = Batch.of_runs([(0, length - 1, [0])], kernels.device)
    index = IndexKeys(torch.randn(1, dim), torch.rand(dim), torch.randn(dim))
    inputs = torch.randn(1, shape.rank + shape.rope_dim), torch.rand(shape.rank), index
    rotation, queries = _rotation(kernels, shape, batch), _Queries(kernels, layer, batch)
    results = []
    for kv in near, PagedKv(pool, near.table + skipped):
        kernels.latent.store(*inputs, rotation, shape, kv, batch)
        results.append(queries.attend([0], kv, batch))
    expect_same(results[1], results[0], "far into the pool")

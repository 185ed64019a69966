"""Checks of the KV cache's kernels on branching batches, bit for bit against plain decoding."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import Batch, branching_row
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv
from dist_specdec.tools.gpu_check.kernels.comparison import expect_same, reference

_PADDING_ROWS = 2
_BEYOND_ANCHOR = 128  # the farthest that a place lies


class Tree(NamedTuple):
    """One sequence of a branching batch. Its node n is stored n places past the anchor."""

    anchor: int
    drafts: int
    depth: int = MAX_CHAIN  # of the deepest draft, if there are that many
    ordinary: int = 1  # rows that end at the anchor, such as a root or a prefill chunk
    earlier: int = 0  # the first so many drafts, which an earlier pass stored


def random_paths(tree: Tree, generator: random.Random) -> list[list[int]]:
    """Each draft's places. One path reaches the tree's depth, with other nodes in between."""
    spine = generator.sample(range(tree.drafts), min(tree.depth, (tree.drafts + 1) // 2))
    paths: list[list[int]] = [[]]
    deepest: list[int] = []
    for draft in range(tree.drafts):
        place = tree.anchor + 1 + draft
        if draft in spine:
            deepest = [*deepest, place]
            paths.append(deepest)
        else:
            parent = generator.choice([path for path in paths if len(path) < tree.depth])
            paths.append([*parent, place])
    return paths[1:]


class _Row(NamedTuple):
    """A row to run. Its input is that of the place `source` in the sequence `tree`."""

    tree: int
    source: int
    slot: int
    anchor: int
    path: Sequence[int] = ()


class _Sequences:
    """Random inputs for each place near some trees' anchors, and a cache to run them in.

    Each tree's history is random pages, which any number of slots may share. All else is NaN.
    """

    def __init__(
        self, kernels: Kernels, heads: Heads, pool: torch.dtype, trees: Sequence[Tree]
    ) -> None:
        self._kernels = kernels
        self._heads = heads
        self._pool = pool
        shape = heads.shape
        width = len(heads.queries) + len(heads.kv) * (1 if shape.values_from_keys else 2)
        # The place from which each sequence is run, at the start of a page.
        self.starts = [max(0, tree.anchor - tree.ordinary) // PAGE * PAGE for tree in trees]
        self._ends = [tree.anchor + 1 + tree.drafts for tree in trees]
        self._inputs = [
            torch.randn(end - start, width * shape.head_dim)
            for start, end in zip(self.starts, self._ends, strict=True)
        ]
        self._page = len(heads.kv), 2, PAGE * shape.head_dim
        self._histories = [torch.randn(start // PAGE, *self._page) for start in self.starts]
        self._frequencies = torch.rand(shape.head_dim // 2)

    def poison(self, tree: int, place: int) -> None:
        self._inputs[tree][place - self.starts[tree]] = torch.nan

    def cache(self, slots: Sequence[int]) -> PagedKv:
        """A cache of shuffled pages, with a slot for each of these trees."""
        pages = [*self._histories]
        firsts = [sum(map(len, pages[:tree])) for tree in range(len(pages))]
        count = sum(map(len, pages))
        table = []
        for tree in slots:
            shared = len(self._histories[tree])
            own = pages_for(self._ends[tree]) - shared
            table.append([*range(firsts[tree], firsts[tree] + shared), *range(count, count + own)])
            count += own
        pages.append(torch.full((count + 1 - sum(map(len, pages)), *self._page), torch.nan))
        width = max(map(len, table))
        entries = torch.tensor([row + [count] * (width - len(row)) for row in table])
        order = torch.randperm(count + 1)
        return PagedKv(torch.cat(pages)[order].to(self._pool), order.argsort()[entries].int())

    def store(self, kv: PagedKv, rows: Sequence[_Row], branches: bool) -> tuple[Tensor, Batch]:
        """Write these rows' KV. Returns their queries, and their batch."""
        fields = [branching_row(0, row.slot, row.anchor, row.path) for row in rows]
        batch = Batch(torch.tensor(fields, dtype=torch.int32).T.contiguous())
        if not branches:
            batch = batch.causal()
        qkv = torch.stack([self._inputs[r.tree][r.source - self.starts[r.tree]] for r in rows])
        angles = reference(self._kernels).rotation(batch.positions, self._frequencies, 1.0)
        return self._kernels.store_kv(qkv, angles, self._heads, kv, batch), batch


def attending(kernels: Kernels, heads: Heads, pool: torch.dtype, trees: Sequence[Tree]) -> None:
    """Check that each row of a branching batch gets the bits that plain decoding of its path does.

    Each tree's last draft is NaN, which no other row may notice. The batch ends in padding.
    """
    generator = random.Random(int(torch.randint(1 << 30, ())))
    trees = [*trees, Tree(anchor=0, drafts=0)]  # the padding's
    sequences = _Sequences(kernels, heads, pool, trees)
    before: list[_Row] = []
    rows: list[_Row] = []
    poisoned: list[int] = []
    for slot, tree in enumerate(trees):
        own = [_Row(slot, at, slot, at) for at in range(sequences.starts[slot], tree.anchor + 1)]
        own += [_Row(slot, p[-1], slot, tree.anchor, p) for p in random_paths(tree, generator)]
        cut = len(own) - tree.drafts - tree.ordinary + tree.earlier
        before += own[:cut]
        rows += own[cut:]
        if tree.drafts > 1:
            sequences.poison(slot, rows[-1].source)
            poisoned.append(len(rows) - 1)
    rows += [rows[-1]] * (_PADDING_ROWS - 1)
    kv = sequences.cache(range(len(trees)))
    if before:
        sequences.store(kv, before, branches=True)
    queries, batch = sequences.store(kv, rows, branches=True)
    found = kernels.attend(queries, heads, kv, batch)

    wanted = [index for index in range(len(rows)) if index not in poisoned]
    exact = _decode_plainly(kernels, heads, sequences, trees, [rows[index] for index in wanted])
    expect_same(found[wanted], exact, "from plain decoding")


def _decode_plainly(
    kernels: Kernels, heads: Heads, sequences: _Sequences, trees: list[Tree], rows: list[_Row]
) -> Tensor:
    """These rows' attention, with each path that ends in a leaf as a sequence of its own."""
    plain: list[_Row] = []
    slots: list[int] = []
    index: dict[tuple[int, int], int] = {}  # of a row of `plain`, by its tree and source
    for row in reversed(rows):
        if (row.tree, row.source) not in index:
            start = sequences.starts[row.tree]
            sources = [*range(start, trees[row.tree].anchor + 1), *row.path]
            for position, source in enumerate(sources, start):
                index.setdefault((row.tree, source), len(plain))
                plain.append(_Row(row.tree, source, len(slots), position))
            slots.append(row.tree)
    kv = sequences.cache(slots)
    queries, batch = sequences.store(kv, plain, branches=False)
    # Only whole runs attend, since a sequence's rows must be adjacent and in order.
    wanted = [index[row.tree, row.source] for row in rows]
    firsts = {plain[at].slot: at for at in sorted(wanted, reverse=True)}
    run = [at for at, row in enumerate(plain) if at >= firsts[row.slot]]
    y = torch.empty_like(queries)
    y[run] = kernels.attend(queries[run], heads, kv, Batch(batch.data[:, run].contiguous()))
    return y[wanted]


def compacting(kernels: Kernels, heads: Heads, pool: torch.dtype, layers: int) -> None:
    """Check that `keep_paths` leaves every layer as if the accepted rows had been a chain.

    The paths are: one whose every row takes the place of the one before, a deep and scattered one,
    one that starts in place, and a root alone.
    """
    scattered = sorted(random.Random(0).sample(range(1, _BEYOND_ANCHOR), MAX_CHAIN - 1))
    accepted = [(13, range(2, 8)), (15, [*scattered, _BEYOND_ANCHOR]), (32, [1, 2, 5]), (7, [])]
    fields: list[list[int]] = []
    paths = torch.full((len(accepted), 1 + MAX_CHAIN), -1, dtype=torch.int32)
    for sequence, (anchor, nodes) in enumerate(accepted):
        slot = len(accepted) - 1 - sequence
        places = [anchor + node for node in nodes]
        for depth in range(len(places) + 1):
            paths[sequence, depth] = len(fields)
            fields.append(branching_row(0, slot, anchor, places[:depth]))
        free = next(a + 1 for a, b in pairwise([anchor, *places, 1 << 30]) if b > a + 1)
        fields.append(branching_row(0, slot, anchor, [free]))  # a rejected draft
    batch = Batch(torch.tensor(fields, dtype=torch.int32).T.contiguous())
    kept = paths[paths >= 0]
    chains = Batch(batch.causal().data[:, kept].contiguous())

    heads = replace(heads, queries=range(0))
    dim = heads.shape.head_dim
    pages = len(accepted) * pages_for(max(anchor for anchor, _ in accepted) + _BEYOND_ANCHOR + 1)
    table = layers * torch.randperm(pages).int().view(len(accepted), -1)
    found = torch.randn(pages * layers, len(heads.kv), 2, PAGE * dim).to(pool)
    exact = found.clone()
    angles = torch.rand(len(batch), dim)
    for layer in range(layers):
        entries = torch.randn(len(batch), len(heads.kv) * (2 - heads.shape.values_from_keys) * dim)
        for memory in found, exact:
            kernels.store_kv(entries, angles, heads, PagedKv(memory[layer:], table), batch)
        kernels.store_kv(entries[kept], angles[kept], heads, PagedKv(exact[layer:], table), chains)
    kernels.keep_paths(PagedKv(found, table), layers, batch, paths)
    expect_same(found.view(torch.uint8), exact.view(torch.uint8), "from a chain's")

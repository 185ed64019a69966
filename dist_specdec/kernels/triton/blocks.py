"""`BlockKernels` in Triton. A program writes to one row, and kernels/blocks.py defines each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.blocks import BlockKernels, Codebooks
from dist_specdec.kernels.triton.launching import Launch, blocks, power_of_two
from dist_specdec.kernels.triton.scoring import LEAST_KEY, key_index, key_score, sort_key

_BLOCK = 1024  # columns that one element-wise program takes
_LOGITS_BLOCK = 2048  # so that one row of 262,144 is a full wave
_MEMBERS_BLOCK = 16  # tokens of a cluster, so that one row's 4,096 fill a GPU
_NEVER = tl.constexpr(float("-inf"))


class TritonBlocks(BlockKernels):
    """The block drafters' kernels on a GPU: one launch each, or two."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def convolve(self, x: Tensor, base: Tensor, changes: Tensor, batch: Batch) -> Tensor:
        y = torch.empty_like(x)
        rows, width = x.shape
        self._launch(
            _convolve,
            (rows, blocks(width, _BLOCK)),
            *(y, x, base, changes, changes.stride(0), batch.positions, batch.anchors),
            WIDTH=width,
            LAGS=len(base),
            GROUPS=changes.shape[1] // len(base),
            BLOCK=_BLOCK,
        )
        return y

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None) -> Tensor:
        y = torch.empty_like(x)
        rows, width = x.shape
        self._launch(_blend, (rows, blocks(width, _BLOCK)), y, gate, x, other, width, BLOCK=_BLOCK)
        return y

    def top_keys(self, logits: Tensor, first: int, count: int) -> Tensor:
        rows, width = logits.shape
        parts = blocks(width, _LOGITS_BLOCK)
        keys = logits.new_empty(parts, rows, count, dtype=torch.int64)
        arguments = keys, logits, width, first
        self._launch(_top_keys, (rows, parts), *arguments, COUNT=count, BLOCK=_LOGITS_BLOCK)
        return self.merge_keys(keys)

    def merge_keys(self, keys: Tensor) -> Tensor:
        parts, rows, count = keys.shape
        merged = keys.new_empty(rows, count)
        room = power_of_two(parts * count)
        self._launch(_merge_keys, (rows,), merged, keys, parts, COUNT=count, ROOM=room)
        return merged

    def rescore(
        self,
        keys: Tensor,
        states: Tensor,
        rows: Tensor,
        previous: Tensor,
        codebooks: Codebooks,
        tokens: range,
    ) -> Tensor:
        logits = states.new_empty(len(rows), len(tokens))
        vocab, rank = codebooks.successors.shape
        self._launch(
            _rescore,
            (len(rows), blocks(len(tokens), _LOGITS_BLOCK)),
            *(logits, keys, states, rows, previous, *codebooks, vocab, len(tokens), tokens.start),
            COUNT=keys.shape[1],
            COUNT_ROOM=power_of_two(keys.shape[1]),
            RANK=rank,
            RANK_ROOM=power_of_two(rank),
            BLOCK=_LOGITS_BLOCK,
        )
        return logits

    def score_clusters(
        self, x: Tensor, clusters: Tensor, members: Tensor, head: Tensor, first: int
    ) -> Tensor:
        logits = x.new_full((len(x), len(head)), -torch.inf)
        size, width = members.shape[1], head.shape[1]
        self._launch(
            _score_clusters,
            (*clusters.shape, blocks(size, _MEMBERS_BLOCK)),
            *(logits, x, clusters, members, head, len(head), first),
            SIZE=size,
            WIDTH=width,
            WIDTH_ROOM=power_of_two(width),
            N=_MEMBERS_BLOCK,
        )
        return logits


@triton.jit(do_not_specialize=["positions", "anchors"])
def _convolve(
    y: tl.tensor,
    x: tl.tensor,
    base: tl.tensor,
    changes: tl.tensor,
    changes_stride: tl.tensor,
    positions: tl.tensor,
    anchors: tl.tensor,
    WIDTH: tl.constexpr,
    LAGS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    rows_before = tl.load(positions + row) - tl.load(anchors + row)
    own_changes = changes + row * changes_stride + column // (WIDTH // GROUPS)
    total = tl.zeros([BLOCK], tl.float32)
    for lag in tl.static_range(LAGS):
        weight = tl.load(base + lag * WIDTH + column, inside, 0)
        weight += tl.load(own_changes + lag * GROUPS, inside, 0)
        total += weight * tl.load(
            x + (row - lag) * WIDTH + column, inside & (rows_before >= lag), 0
        )
    tl.store(y + row * WIDTH + column, total, inside)


@triton.jit
def _blend(
    y: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    z = tl.load(gate + at, inside, 0)
    small = tl.exp(-tl.abs(z))
    share = tl.where(z < 0, small, 1.0) / (1 + small)
    blended = share * tl.load(x + at, inside, 0)
    if other is not None:
        blended += (1 - share) * tl.load(other + at, inside, 0)
    tl.store(y + at, blended, inside)


@triton.jit
def _store_greatest(target: tl.tensor, keys: tl.tensor, COUNT: tl.constexpr) -> None:
    """Write the greatest of `keys`, in falling order. All but `LEAST_KEY` differ."""
    for place in range(COUNT):
        best = tl.max(keys, 0)
        tl.store(target + place, best)
        keys = tl.where(keys == best, LEAST_KEY, keys)


@triton.jit(do_not_specialize=["first"])
def _top_keys(
    keys: tl.tensor,
    logits: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The greatest keys in one block of a row, into `[blocks, rows, COUNT]`."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = block * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    scores = tl.load(logits + row * width + column, inside, _NEVER)
    own = sort_key(tl.where(scores == scores, scores, _NEVER), first + column)
    target = keys + (block * tl.num_programs(0) + row) * COUNT
    _store_greatest(target, tl.where(inside, own, LEAST_KEY), COUNT)


@triton.jit
def _merge_keys(
    merged: tl.tensor, keys: tl.tensor, parts: tl.tensor, COUNT: tl.constexpr, ROOM: tl.constexpr
) -> None:
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, ROOM)
    part = index // COUNT
    at = (part * tl.num_programs(0) + row) * COUNT + index % COUNT
    _store_greatest(merged + row * COUNT, tl.load(keys + at, part < parts, LEAST_KEY), COUNT)


@triton.jit(do_not_specialize=["rows", "previous_tokens", "first"])
def _rescore(
    logits: tl.tensor,
    keys: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    previous_tokens: tl.tensor,
    predecessors: tl.tensor,
    successors: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    COUNT_ROOM: tl.constexpr,
    RANK: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of a row's logits: -inf throughout, and then the candidates that lie in it."""
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    end = tl.minimum(start + BLOCK, width)
    every_column = start + tl.arange(0, BLOCK)
    tl.store(logits + row * width + every_column, _NEVER, every_column < end)

    source = tl.load(rows + row).to(tl.int64)
    place = tl.arange(0, COUNT_ROOM)
    key = tl.load(keys + source * COUNT + place, place < COUNT, LEAST_KEY)
    candidate = key_index(key)  # -1 for `LEAST_KEY`
    column = candidate - first
    here = (column >= start) & (column < end)

    previous = tl.load(previous_tokens + row).to(tl.int64)
    feature = tl.arange(0, RANK_ROOM)
    read = (feature < RANK) & (previous >= 0) & (previous < vocab)
    context = tl.load(predecessors + previous * RANK + feature, read, 0).to(tl.float32)
    context *= tl.load(states + source * RANK + feature, read, 0)
    entries = successors + candidate.to(tl.int64)[:, None] * RANK + feature[None, :]
    vectors = tl.load(entries, (here & (candidate < vocab))[:, None] & read[None, :], 0)
    scores = key_score(key) + tl.sum(vectors.to(tl.float32) * context[None, :], 1)
    tl.debug_barrier()  # another thread wrote the -inf that a score replaces
    tl.store(logits + row * width + column, scores, here)


@triton.jit(do_not_specialize=["first"])
def _score_clusters(
    logits: tl.tensor,
    x: tl.tensor,
    clusters: tl.tensor,
    members: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_ROOM: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The logits of N tokens of one cluster that one row chose."""
    row = tl.program_id(0).to(tl.int64)
    cluster = key_index(tl.load(clusters + row * tl.num_programs(1) + tl.program_id(1)))
    place = tl.program_id(2) * N + tl.arange(0, N)
    column = tl.load(members + cluster * SIZE + place, place < SIZE, -1).to(tl.int64) - first
    held = (column >= 0) & (column < tokens)
    feature = tl.arange(0, WIDTH_ROOM)[None, :]
    weights = tl.load(
        head + column[:, None] * WIDTH + feature, held[:, None] & (feature < WIDTH), 0
    )
    values = tl.load(x + row * WIDTH + feature, feature < WIDTH, 0)
    tl.store(logits + row * tokens + column, tl.sum(weights.to(tl.float32) * values, 1), held)

"""Attention over a latent cache, in torch, for every backend and device.

Sums run in fp64, as in `torch_backend`, so a row's result does not depend on how the work is cut.
That leaves it free to be cut into pieces of a bounded size, however long the sequence.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv, key_ids, rank_keys

_KEYS_AT_ONCE = 2048
_VALUES_AT_ONCE = 1 << 23  # in any one temporary


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """RoPE on `[rows, heads, dim]`. Pairs come out half a row apart, however they went in."""
    cos, sin = rotation[:, None].chunk(2, -1)
    low, high = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def store(entries: Tensor, kv: PagedKv, batch: Batch) -> None:
    """Write `[rows, width]` to a pool of `[pages, PAGE, width]`."""
    if kv.pool.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-448, 448)
    pages = kv.table[batch.slots, batch.positions // PAGE]
    kv.pool[pages, batch.positions % PAGE] = entries.to(kv.pool.dtype)


def pieces(batch: Batch, width: int) -> Iterator[tuple[slice, int, range]]:
    """Rows of one sequence, its slot and their positions. A row takes `width` values for a key."""
    row, step = 0, max(1, _VALUES_AT_ONCE // (_KEYS_AT_ONCE * width))
    for slot, positions in batch.runs:
        for start in range(0, len(positions), step):
            part = positions[start : start + step]
            yield slice(row, row + len(part)), slot, part
            row += len(part)


class History:
    """Some columns of one sequence's cached rows, as the queries at `positions` see them."""

    def __init__(self, kv: PagedKv, slot: int, positions: range, columns: slice) -> None:
        self._pool, self._pages, self._end = kv.pool[..., columns], kv.table[slot], positions.stop
        self._own = torch.arange(positions.start, positions.stop, device=kv.pool.device)[:, None]

    def blocks(self, chosen: Tensor | None = None) -> Iterable[Tensor]:
        """Positions to read: all of them, as `[keys]`, or each row's own, as `[rows, keys]`."""
        seen = torch.arange(self._end, device=self._own.device) if chosen is None else chosen
        return seen.split(_KEYS_AT_ONCE, -1)

    def read(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Those entries, in fp64, and which of them lie in each row's future."""
        return self._pool[self._pages[seen // PAGE], seen % PAGE].double(), seen > self._own


def attend(queries: Tensor, history: History, values: int, chosen: Tensor | None) -> Tensor:
    """fp64 `[rows, heads, width]` to `[rows, heads, values]`. A key starts with its value."""
    # The peak stays finite, so that a block that is hidden whole adds nothing.
    peak = torch.full_like(queries[..., :1], torch.finfo(torch.float64).min)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(queries[..., :values])
    for seen in history.blocks(chosen):
        keys, hidden = history.read(seen)
        scores = (queries @ keys.mT).masked_fill_(hidden[:, None], -torch.inf)
        before, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade, weights = (before - peak).exp(), scores.sub_(peak).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        mixed = mixed * fade + weights @ keys[..., :values]
    return mixed / total


def select(queries: Tensor, weights: Tensor, history: History, count: int) -> Tensor:
    """Each row's `count` best positions, by the sum over heads of weight x relu(query . key).

    Ties go to the earliest. A row with fewer positions behind it is given some of its future.
    """
    queries, weights = queries.double(), weights.double()[:, None]
    best = torch.empty(len(queries), 0, dtype=torch.int64, device=queries.device)
    for seen in history.blocks():
        keys, hidden = history.read(seen)
        scores = (weights @ (queries @ keys.T).relu_())[:, 0].float()
        best = torch.cat([best, rank_keys(scores.masked_fill_(hidden, -torch.inf), seen)], 1)
        best = best.topk(min(count, best.shape[1])).values
    return key_ids(best)

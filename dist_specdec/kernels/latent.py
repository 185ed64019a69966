"""Multi-head latent attention (MLA) and its sparse indexer, in torch, for every backend.

Sums run in fp64, as in `torch_backend`, so a row's result does not depend on how the work is cut.
That leaves it free to be cut into pieces of a bounded size, however long the sequence.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import FLOAT8_MAX, PagedKv
from dist_specdec.kernels.keys import key_ids, sort_keys

_KEYS_AT_ONCE = 2048  # in one step of the online softmax
_VALUES_AT_ONCE = 1 << 23  # in any one temporary


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """RoPE on `[rows, heads, dim]`. Pairs come out half a row apart, however they went in."""
    cos, sin = rotation[:, None].chunk(2, -1)
    low, high = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def store(entries: Tensor, kv: PagedKv, batch: Batch) -> None:
    """Write `[rows, width]` to a pool of `[pages, PAGE, width]`."""
    if kv.pool.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-FLOAT8_MAX, FLOAT8_MAX)
    pages = kv.table[batch.slots, batch.positions // PAGE]
    kv.pool[pages, batch.positions % PAGE] = entries.to(kv.pool.dtype)


def pieces(batch: Batch, width: int) -> Iterator[tuple[slice, int, range]]:
    """Cut a batch into pieces that bound the temporaries, where a row takes `width` values a key.

    Each piece is some rows of one sequence, its slot, and their positions.
    """
    row = 0
    step = max(1, _VALUES_AT_ONCE // (_KEYS_AT_ONCE * width))
    for slot, positions in batch.runs:
        for start in range(0, len(positions), step):
            part = positions[start : start + step]
            yield slice(row, row + len(part)), slot, part
            row += len(part)


class History:
    """A reader of some columns of one sequence's cache, as the queries at `positions` see them.

    The latent attention layer makes one for each of its `pieces`, for `attend` and `select`.
    """

    def __init__(self, kv: PagedKv, slot: int, positions: range, columns: slice) -> None:
        self._pool = kv.pool[..., columns]
        self._pages = kv.table[slot]
        self._end = positions.stop
        self._queries_at = torch.arange(positions.start, positions.stop, device=kv.pool.device)

    def blocks(self, chosen: Tensor | None = None) -> Iterable[Tensor]:
        """Blocks of positions to read: all, as `[keys]`, or the `chosen`, as `[rows, keys]`."""
        seen = torch.arange(self._end, device=self._pool.device) if chosen is None else chosen
        return seen.split(_KEYS_AT_ONCE, -1)

    def read(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The entries at `seen`, in fp64, and which of them lie in each row's future."""
        entries = self._pool[self._pages[seen // PAGE], seen % PAGE].double()
        return entries, seen > self._queries_at[:, None]


def attend(queries: Tensor, history: History, values: int, chosen: Tensor | None) -> Tensor:
    """Attention by an online softmax: fp64 `[rows, heads, width]` to `[rows, heads, values]`.

    A key's first `values` columns are its value. `chosen` is from `select`, or None for all keys.
    """
    # The peak stays finite, so that a block that is hidden whole adds nothing.
    peak = torch.full_like(queries[..., :1], torch.finfo(torch.float64).min)
    total = torch.zeros_like(peak)
    mixed = torch.zeros_like(queries[..., :values])
    for seen in history.blocks(chosen):
        keys, hidden = history.read(seen)
        scores = (queries @ keys.mT).masked_fill_(hidden[:, None], -torch.inf)
        before = peak
        peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade = (before - peak).exp()
        weights = scores.sub_(peak).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        mixed = mixed * fade + weights @ keys[..., :values]
    return mixed / total


def select(queries: Tensor, weights: Tensor, history: History, count: int) -> Tensor:
    """Each row's `count` best positions, by the sum over heads of weight x relu(query . key).

    Ties go to the earliest. A row with fewer positions behind it is given some of its future.
    """
    queries = queries.double()
    weights = weights.double()[:, None]
    best = torch.empty(len(queries), 0, dtype=torch.int64, device=queries.device)
    for seen in history.blocks():
        keys, hidden = history.read(seen)
        scores = (weights @ (queries @ keys.T).relu_())[:, 0].float()
        best = torch.cat([best, sort_keys(scores.masked_fill_(hidden, -torch.inf), seen)], 1)
        best = best.topk(min(count, best.shape[1])).values
    return key_ids(best)

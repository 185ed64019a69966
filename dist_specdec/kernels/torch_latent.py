"""`LatentKernels` in torch: the reference for the other backends.

Sums run in fp64, as in `torch_backend`, so a row's result does not depend on how the work is cut.
That leaves it free to be cut into pieces of a bounded size, however long the sequence.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import FLOAT8_MAX, Kernels, PagedKv
from dist_specdec.kernels.keys import key_ids, sort_keys
from dist_specdec.kernels.latent import EPS, IndexKeys, LatentHeads, LatentKernels
from dist_specdec.kernels.quantized import Quantized

_KEYS_AT_ONCE = 2048  # in one step of the online softmax
_VALUES_AT_ONCE = 1 << 23  # in any one temporary


class TorchLatent(LatentKernels):
    """Latent attention in plain torch operations. It reads the batch on the host."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def pack(self, weight: Tensor | Quantized) -> Tensor | Quantized:
        self._kernels.weight_bytes += weight.nbytes
        return weight

    def store(
        self,
        compressed: Tensor,
        norm: Tensor,
        index: IndexKeys | None,
        rotation: Tensor,
        shape: LatentShape,
        kv: PagedKv,
        batch: Batch,
    ) -> None:
        latent, key = compressed.tensor_split([shape.rank], 1)
        parts = [
            F.rms_norm(latent.double(), norm.shape, norm.double(), EPS).float(),
            _rotate(key[:, None], rotation, shape.interleaved)[:, 0],
        ]
        if index:
            keys, weight, bias = (tensor.double() for tensor in index)
            normed = F.layer_norm(keys, weight.shape, weight, bias, EPS).float()
            parts.append(_rotate_first(normed[:, None], rotation)[:, 0])
        entries = torch.cat(parts, 1)
        if kv.pool.dtype == torch.float8_e4m3fn:
            entries = entries.clamp(-FLOAT8_MAX, FLOAT8_MAX)
        pages = kv.table[batch.slots, batch.places // PAGE]
        kv.pool[pages, batch.places % PAGE] = entries.to(kv.pool.dtype)

    def absorb(self, queries: Tensor, rotation: Tensor, heads: LatentHeads, batch: Batch) -> Tensor:
        shape = heads.shape
        fixed, rotary = queries.unflatten(1, (heads.count, -1)).tensor_split([shape.nope_dim], -1)
        rotated = _rotate(rotary, rotation, shape.interleaved)
        periods = (batch.positions // shape.growth_period).double()
        scales = heads.scale * (1 + shape.growth * periods[:, None].log1p())
        absorbed = queries.new_empty(len(queries), heads.count, shape.rank + shape.rope_dim)
        for head in range(heads.count):
            to_key = _matrix_of(heads, head)[: shape.nope_dim]
            parts = [fixed[:, head].double() @ to_key, rotated[:, head]]
            absorbed[:, head] = torch.cat(parts, 1) * scales
        return absorbed.flatten(1)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotation: Tensor,
        shape: LatentShape,
        kv: PagedKv,
        batch: Batch,
    ) -> Tensor:
        indexer = shape.indexer
        assert indexer
        queries = _rotate_first(queries.unflatten(1, (indexer.heads, -1)), rotation)
        chosen = torch.zeros(len(batch), indexer.chosen, dtype=torch.int32, device=queries.device)
        columns = slice(shape.rank + shape.rope_dim, None)
        for rows, history in _pieces(kv, batch, columns, indexer.heads):
            best = _select(queries[rows].double(), weights[rows].double(), history, indexer.chosen)
            chosen[rows, : best.shape[1]] = best
        return chosen

    def attend(
        self, queries: Tensor, chosen: Tensor | None, heads: LatentHeads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        rank = heads.shape.rank
        width = rank + heads.shape.rope_dim
        queries = queries.unflatten(1, (heads.count, width))
        mixed = queries.new_empty(len(queries), heads.count, rank)
        per_key = heads.count if chosen is None else max(heads.count, width)
        for rows, history in _pieces(kv, batch, slice(width), per_key):
            seen = history.positions if chosen is None else history.meaningful(chosen[rows])
            mixed[rows] = _attend(queries[rows].double(), history, seen, rank)
        return mixed.flatten(1)

    def expand(self, mixed: Tensor, heads: LatentHeads) -> Tensor:
        mixed = mixed.unflatten(1, (heads.count, -1))
        values = mixed.new_empty(len(mixed), heads.count, heads.value_dim)
        for head in range(heads.count):
            to_value = _matrix_of(heads, head)[heads.shape.nope_dim :]
            values[:, head] = mixed[:, head].double() @ to_value.T
        return values.flatten(1)

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        rows = paths[paths >= 0]
        rows = rows[batch.places[rows] != batch.positions[rows], None]
        layer = torch.arange(layers, device=kv.pool.device)

        def index(places: Tensor) -> tuple[Tensor, Tensor]:
            return kv.table[batch.slots[rows], places // PAGE] + layer, places % PAGE

        entries = kv.pool.view(torch.uint8)
        entries[index(batch.positions[rows])] = entries[index(batch.places[rows])]


def _rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """RoPE on `[rows, heads, rope_dim]`."""
    cos, sin = rotation[:, None].chunk(2, -1)
    low, high = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _rotate_first(x: Tensor, rotation: Tensor) -> Tensor:
    """The indexer's RoPE, on the first values of `[rows, heads, head_dim]`."""
    rotary, fixed = x.tensor_split([rotation.shape[1]], -1)
    return torch.cat([_rotate(rotary, rotation, interleaved=False), fixed], -1)


def _matrix_of(heads: LatentHeads, head: int) -> Tensor:
    """One head's rows of `kv_b_proj`, as fp64 `[nope_dim + value_dim, rank]`."""
    height = heads.shape.nope_dim + heads.value_dim
    rows = heads.matrix[head * height : (head + 1) * height]
    return (rows.expand() if isinstance(rows, Quantized) else rows).double()


class _History:
    """Some columns of one sequence's cache, as some of its rows see them.

    Rows of a branching batch see different entries, so it takes only one of those.
    """

    def __init__(self, kv: PagedKv, columns: slice, slot: int, rows: Batch) -> None:
        self._pool = kv.pool[..., columns]
        self._pages = kv.table[slot]
        self._queries_at = rows.positions[:, None]
        self._last = int(rows.positions.max())
        self.positions = torch.arange(self._last + 1, device=kv.pool.device)
        self._places = self.positions
        if rows.branches:
            anchor = int(rows.anchors[0])
            path = rows.paths[: self._last - anchor, 0]
            self._places = torch.cat([self.positions[: anchor + 1], path])

    def meaningful(self, chosen: Tensor) -> Tensor:
        """`select`'s positions, with one of the future wherever they have no meaning."""
        chosen = chosen[:, : self._last + 1].long()
        beyond = self.positions[: chosen.shape[1]] > self._queries_at
        return chosen.masked_fill(beyond, self._last)

    def read(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The entries at `[keys]` or `[rows, keys]`, in fp64, and which are in a row's future."""
        places = self._places[seen]
        entries = self._pool[self._pages[places // PAGE], places % PAGE].double()
        return entries, seen > self._queries_at


def _pieces(
    kv: PagedKv, batch: Batch, columns: slice, per_key: int
) -> Iterator[tuple[slice, _History]]:
    """Cut a batch into rows of one sequence each, where a row takes `per_key` values a key."""
    step = 1 if batch.branches else max(1, _VALUES_AT_ONCE // (_KEYS_AT_ONCE * per_key))
    stop = 0
    for slot, run in batch.runs:
        first, stop = stop, stop + len(run)
        for start in range(first, stop, step):
            rows = slice(start, min(start + step, stop))
            part = Batch(batch.data[:, rows])
            part.positions = batch.positions[rows]  # a drafter may have moved them
            yield rows, _History(kv, columns, slot, part)


def _attend(queries: Tensor, history: _History, seen: Tensor, rank: int) -> Tensor:
    """An online softmax over the positions `seen`: `[rows, heads, width]` to `[.., rank]`."""
    # The peak stays finite, so that a block that is hidden whole adds nothing.
    peak = torch.full_like(queries[..., :1], torch.finfo(torch.float64).min)
    total = torch.zeros_like(peak)
    mixed = torch.zeros_like(queries[..., :rank])
    for block in seen.split(_KEYS_AT_ONCE, -1):
        keys, hidden = history.read(block)
        scores = (queries @ keys.mT).masked_fill_(hidden[:, None], -torch.inf)
        before = peak
        peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade = (before - peak).exp()
        weights = scores.sub_(peak).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        mixed = mixed * fade + weights @ keys[..., :rank]
    return mixed / total


def _select(queries: Tensor, weights: Tensor, history: _History, count: int) -> Tensor:
    """Each row's best `count` positions, ascending. One with fewer is given some of its future."""
    best = torch.empty(len(queries), 0, dtype=torch.int64, device=queries.device)
    for block in history.positions.split(_KEYS_AT_ONCE):
        keys, hidden = history.read(block)
        scores = (weights[:, None] @ (queries @ keys.T).relu_())[:, 0].float()
        scores.masked_fill_(hidden | scores.isnan(), -torch.inf)
        best = torch.cat([best, sort_keys(scores, block)], 1)
        best = best.topk(min(count, best.shape[1])).values
    return key_ids(best).sort().values

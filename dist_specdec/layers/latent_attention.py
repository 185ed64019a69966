"""Multi-head latent attention, split by head. Every rank caches the same one row for a token.

The heads' keys and values are never made: `kv_b_proj`, which would make them from the latent, is
applied to the queries and to the attention's result instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, IndexerShape
from dist_specdec.kernels import latent
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.linear import ColumnParallel, RowParallel
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard

_EPS = 1e-6  # of the norms inside, whatever the model's others have


def _whole(shard: Shard, module: str) -> ColumnParallel:
    return ColumnParallel(shard, {module: range(shard.weights.stored(f"{module}.weight").shape[0])})


class Indexer:
    """Chooses the keys that a query attends to. It is whole on every rank, so all choose alike."""

    def __init__(self, shard: Shard, module: str, shape: IndexerShape) -> None:
        self.shape = shape
        self._query, self._key, self._weights = (
            _whole(shard, f"{module}.{name}") for name in ("wq_b", "wk", "weights_proj")
        )
        self._norm = [
            shard.weights.read(f"{module}.k_norm.{part}", torch.float32).double()
            for part in ("weight", "bias")
        ]

    def keys(self, x: Tensor, rotation: Tensor) -> Tensor:
        weight, bias = self._norm
        normed = F.layer_norm(self._key(x).double(), weight.shape, weight, bias, _EPS).float()
        return self._rotate(normed, rotation)[:, 0]

    def queries(self, x: Tensor, query_latent: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, heads, head_dim]` and the heads' weights, unscaled: only the order counts."""
        return self._rotate(self._query(query_latent), rotation), self._weights(x)

    def _rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, self.shape.head_dim))
        turning, still = heads.tensor_split([rotation.shape[1]], -1)
        return torch.cat([latent.rotate(turning, rotation, interleaved=False), still], -1)


class LatentAttention:
    def __init__(self, shard: Shard, module: str, shape: AttentionShape) -> None:
        assert shape.latent
        own = self._shape = shape.latent
        self._scale, mine = shape.scale, shard.share(shape.heads)

        def features(each: int) -> range:
            return range(mine.start * each, mine.stop * each)

        def absorbed() -> tuple[Tensor, ...]:
            stored = shard.matrix(f"{module}.kv_b_proj", features(own.nope_dim + shape.head_dim))
            matrix = stored.float() if isinstance(stored, Tensor) else stored.expand()
            shard.kernels.weight_bytes += matrix.nbytes
            return matrix.unflatten(0, (len(mine), -1)).tensor_split([own.nope_dim], 1)

        self._narrow = None
        if own.query_rank:
            norm = RmsNorm(shard, f"{module}.q_a_layernorm", _EPS)
            self._narrow = _whole(shard, f"{module}.q_a_proj"), norm
        name = f"{module}.q_b_proj" if own.query_rank else f"{module}.q_proj"
        self._queries = ColumnParallel(shard, {name: features(own.nope_dim + own.rope_dim)})
        self._compress = _whole(shard, f"{module}.kv_a_proj_with_mqa")
        self._norm = RmsNorm(shard, f"{module}.kv_a_layernorm", _EPS)
        # Each is fp32 `[heads, dim, rank]`.
        self._to_keys, self._to_values = shard.once([f"{module}.kv_b_proj"], mine, absorbed)
        self._out = RowParallel(shard, f"{module}.o_proj", features(shape.head_dim))
        self._indexer = own.indexer and Indexer(shard, f"{module}.indexer", own.indexer)

    def store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        """Write `[rows, latent | RoPE key | the indexer's key]`."""
        compressed, key = self._compress(x).tensor_split([self._shape.rank], 1)
        key = latent.rotate(key[:, None], rotation, self._shape.interleaved)[:, 0]
        parts = [self._norm(compressed.contiguous()), key]
        if self._indexer:
            parts.append(self._indexer.keys(x, rotation))
        latent.store(torch.cat(parts, 1), kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        self.store(x, rotation, kv, batch)
        shape, indexer, heads = self._shape, self._indexer, len(self._to_keys)
        source = x
        for step in self._narrow or ():
            source = step(source)
        queries = self._queries(source).unflatten(1, (heads, -1))
        still, turning = queries.tensor_split([shape.nope_dim], -1)
        turned = latent.rotate(turning, rotation, shape.interleaved)
        # Short of the indexer's count, every key is chosen.
        limit = indexer.shape.chosen if indexer else torch.inf
        sparse = any(positions.stop > limit for _, positions in batch.runs)
        if indexer and sparse:
            index_queries, index_weights = indexer.queries(x, source, rotation)
        width, scales, outputs = shape.rank + shape.rope_dim, self._scales(batch), []
        to_keys, to_values = self._to_keys.double(), self._to_values.double()
        widest = max(width, indexer.shape.heads) if indexer and sparse else 0
        for rows, slot, positions in latent.pieces(batch, max(heads, widest)):
            chosen = None
            if indexer and positions.stop > limit:
                index = latent.History(kv, slot, positions, slice(width, None))
                count = indexer.shape.chosen
                chosen = latent.select(index_queries[rows], index_weights[rows], index, count)
            absorbed = torch.einsum("rhd,hdc->rhc", still[rows].double(), to_keys)
            own = torch.cat([absorbed, turned[rows]], -1) * scales[rows, None, None]
            history = latent.History(kv, slot, positions, slice(width))
            mixed = latent.attend(own, history, shape.rank, chosen)
            outputs.append(torch.einsum("rhc,hdc->rhd", mixed, to_values).float().flatten(1))
        return self._out(torch.cat(outputs))

    def _scales(self, batch: Batch) -> Tensor:
        periods = (batch.positions // self._shape.growth_period).double()
        return self._scale * (1 + self._shape.growth * periods.log1p())

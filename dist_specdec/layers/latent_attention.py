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
from dist_specdec.kernels.interface import PagedKv, Unsummed
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard

_EPS = 1e-6  # of the norms inside, whatever the model's others have


class Indexer:
    """Chooses the keys that a query attends to. It is whole on every rank, so all choose alike."""

    def __init__(self, shard: Shard, module: str, shape: IndexerShape) -> None:
        self.shape = shape
        self._query, self._key, self._weights = (
            Linear(shard, f"{module}.{name}") for name in ("wq_b", "wk", "weights_proj")
        )
        self._norm = [shard.tensor(f"{module}.k_norm.{p}").double() for p in ("weight", "bias")]

    def keys(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Each row's key for the cache, `[rows, head_dim]`."""
        weight, bias = self._norm
        normed = F.layer_norm(self._key(x).double(), weight.shape, weight, bias, _EPS).float()
        return self._rotate(normed, rotation)[:, 0]

    def queries(self, x: Tensor, query_latent: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, heads, head_dim]` and the heads' weights, unscaled: only the order counts."""
        return self._rotate(self._query(query_latent), rotation), self._weights(x)

    def _rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, self.shape.head_dim))
        rotary, fixed = heads.tensor_split([rotation.shape[1]], -1)
        return torch.cat([latent.rotate(rotary, rotation, interleaved=False), fixed], -1)


class LatentAttention:
    """One block of latent attention, `[rows, inputs]` to `[rows, hidden]`, computed in torch."""

    def __init__(self, shard: Shard, module: str, shape: AttentionShape) -> None:
        assert shape.latent
        shard.forbid_replay()
        self._shape = shape.latent
        self._scale = shape.scale
        self._narrow = None
        if shape.latent.query_rank:
            norm = RmsNorm(shard, f"{module}.q_a_layernorm", _EPS)
            self._narrow = Linear(shard, f"{module}.q_a_proj"), norm
        self._queries = Linear(shard, f"{module}.q_b_proj" if self._narrow else f"{module}.q_proj")
        self._compress = Linear(shard, f"{module}.kv_a_proj_with_mqa")
        self._norm = RmsNorm(shard, f"{module}.kv_a_layernorm", _EPS)
        key_dim = shape.latent.nope_dim
        by_head = shard.expanded(f"{module}.kv_b_proj").unflatten(0, (-1, key_dim + shape.head_dim))
        # Each is `[this rank's heads, dim, the latent's width]`.
        self._to_keys, self._to_values = by_head.tensor_split([key_dim], 1)
        self._out = RowParallelLinear(shard, f"{module}.o_proj")
        indexer = shape.latent.indexer
        self._indexer = Indexer(shard, f"{module}.indexer", indexer) if indexer else None

    def store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        """Write `[rows, latent | RoPE key | the indexer's key]`."""
        compressed, key = self._compress(x).tensor_split([self._shape.rank], 1)
        key = latent.rotate(key[:, None], rotation, self._shape.interleaved)[:, 0]
        parts = [self._norm(compressed.contiguous()), key]
        if self._indexer:
            parts.append(self._indexer.keys(x, rotation))
        latent.store(torch.cat(parts, 1), kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self._out(self._attend(x, rotation, kv, batch))

    def unsummed(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Unsummed:
        """The same, for adding to a `Residual`."""
        return self._out.unsummed(self._attend(x, rotation, kv, batch))

    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Store the rows and attend: `[rows, this rank's heads x head_dim]`."""
        self.store(x, rotation, kv, batch)
        shape, indexer = self._shape, self._indexer
        heads = len(self._to_keys)
        query_input = x
        for step in self._narrow or ():
            query_input = step(query_input)
        queries = self._queries(query_input).unflatten(1, (heads, -1))
        fixed, rotary = queries.tensor_split([shape.nope_dim], -1)
        rotated = latent.rotate(rotary, rotation, shape.interleaved)
        # Short of the indexer's count, every key is chosen.
        limit = indexer.shape.chosen if indexer else torch.inf
        sparse = any(positions.stop > limit for _, positions in batch.runs)
        if indexer and sparse:
            index_queries, index_weights = indexer.queries(x, query_input, rotation)
        width = shape.rank + shape.rope_dim
        scales = self._scales(batch)
        outputs = []
        to_keys, to_values = self._to_keys.double(), self._to_values.double()
        widest = max(width, indexer.shape.heads) if indexer and sparse else 0
        for rows, slot, positions in latent.pieces(batch, max(heads, widest)):
            chosen = None
            if indexer and positions.stop > limit:
                index = latent.History(kv, slot, positions, slice(width, None))
                count = indexer.shape.chosen
                chosen = latent.select(index_queries[rows], index_weights[rows], index, count)
            absorbed = torch.einsum("rhd,hdc->rhc", fixed[rows].double(), to_keys)
            full_queries = torch.cat([absorbed, rotated[rows]], -1) * scales[rows, None, None]
            history = latent.History(kv, slot, positions, slice(width))
            mixed = latent.attend(full_queries, history, shape.rank, chosen)
            outputs.append(torch.einsum("rhc,hdc->rhd", mixed, to_values).float().flatten(1))
        return torch.cat(outputs)

    def _scales(self, batch: Batch) -> Tensor:
        """Each row's factor on its scores, which grows with position in Mistral Large 3."""
        periods = (batch.positions // self._shape.growth_period).double()
        return self._scale * (1 + self._shape.growth * periods.log1p())

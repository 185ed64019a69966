"""Multi-head latent attention, split by head. All heads read the same one entry for a token.

So every rank of an attention group caches a copy. `kernels/latent.py` explains the arithmetic.
"""

from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.latent import EPS, IndexKeys, LatentHeads
from dist_specdec.layers.attention import AttentionBlock
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard


class Indexer:
    """Chooses the keys that a query attends to. It is whole on every rank, so all choose alike."""

    def __init__(self, shard: Shard, module: str, shape: LatentShape) -> None:
        self._kernels = shard.kernels.latent
        self._shape = shape
        self._queries = Linear(shard, f"{module}.wq_b")
        self._keys = Linear(shard, f"{module}.wk")
        self._weights = Linear(shard, f"{module}.weights_proj")
        self._norm_weight = shard.tensor(f"{module}.k_norm.weight")
        self._norm_bias = shard.tensor(f"{module}.k_norm.bias")

    def keys(self, x: Tensor) -> IndexKeys:
        """Each row's key, for the cache."""
        return IndexKeys(self._keys(x), self._norm_weight, self._norm_bias)

    def choose(
        self, x: Tensor, query_latent: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch
    ) -> Tensor:
        """Each row's positions, `[rows, chosen]`. Scores go unscaled: only their order counts."""
        queries = self._queries(query_latent)
        return self._kernels.select(queries, self._weights(x), rotation, self._shape, kv, batch)


class LatentAttention(AttentionBlock):
    """A block of latent attention."""

    def __init__(self, shard: Shard, module: str, shape: AttentionShape) -> None:
        super().__init__(shard, module)
        latent = shape.latent
        assert latent
        self._latent = shard.kernels.latent
        self._narrow = None
        if latent.query_rank:
            norm = RmsNorm(shard, f"{module}.q_a_layernorm", EPS)
            self._narrow = Linear(shard, f"{module}.q_a_proj"), norm
        self._queries = Linear(shard, f"{module}.q_b_proj" if self._narrow else f"{module}.q_proj")
        self._compress = Linear(shard, f"{module}.kv_a_proj_with_mqa")
        self._norm = shard.tensor(f"{module}.kv_a_layernorm.weight")
        expansion = f"{module}.kv_b_proj"
        matrix = shard.once(
            [expansion], "by head", lambda: self._latent.pack(shard.matrix(expansion))
        )
        heads, _ = shard.heads(shape)
        self._heads = LatentHeads(latent, len(heads), shape.head_dim, shape.scale, matrix)
        self._indexer = Indexer(shard, f"{module}.indexer", latent) if latent.indexer else None

    def _store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        index = self._indexer.keys(x) if self._indexer else None
        shape = self._heads.shape
        self._latent.store(self._compress(x), self._norm, index, rotation, shape, kv, batch)

    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        kernels, heads = self._latent, self._heads
        self._store(x, rotation, kv, batch)
        query_input = x
        for step in self._narrow or ():
            query_input = step(query_input)
        chosen = None
        if self._indexer:
            chosen = self._indexer.choose(x, query_input, rotation, kv, batch)
        queries = kernels.absorb(self._queries(query_input), rotation, heads, batch)
        return kernels.expand(kernels.attend(queries, chosen, heads, kv, batch), heads)

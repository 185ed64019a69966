"""Multi-head latent attention, split by head. Every rank caches the same one entry for a token.

`kernels/latent.py` explains the arithmetic.
"""

from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, LatentShape
from dist_specdec.config.sharding import head_share
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv, Unsummed
from dist_specdec.kernels.latent import EPS, IndexKeys, LatentHeads
from dist_specdec.kernels.torch_latent import TorchLatent
from dist_specdec.layers.linear import Linear, RowParallelLinear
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


class LatentAttention:
    """One block of latent attention, `[rows, inputs]` to `[rows, hidden]`."""

    def __init__(self, shard: Shard, module: str, shape: AttentionShape) -> None:
        latent = shape.latent
        assert latent
        self._kernels = shard.kernels.latent
        if isinstance(self._kernels, TorchLatent):
            shard.forbid_replay()
        self._narrow = None
        if latent.query_rank:
            norm = RmsNorm(shard, f"{module}.q_a_layernorm", EPS)
            self._narrow = Linear(shard, f"{module}.q_a_proj"), norm
        self._queries = Linear(shard, f"{module}.q_b_proj" if self._narrow else f"{module}.q_proj")
        self._compress = Linear(shard, f"{module}.kv_a_proj_with_mqa")
        self._norm = shard.tensor(f"{module}.kv_a_layernorm.weight")
        expansion = f"{module}.kv_b_proj"
        matrix = shard.once(
            [expansion], "by head", lambda: self._kernels.pack(shard.matrix(expansion))
        )
        heads, _ = head_share(shape, shard.group.rank, shard.group.size)
        self._heads = LatentHeads(latent, len(heads), shape.head_dim, shape.scale, matrix)
        self._out = RowParallelLinear(shard, f"{module}.o_proj")
        self._indexer = Indexer(shard, f"{module}.indexer", latent) if latent.indexer else None

    def store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        """Write each row's entry to the cache."""
        index = self._indexer.keys(x) if self._indexer else None
        shape = self._heads.shape
        self._kernels.store(self._compress(x), self._norm, index, rotation, shape, kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self._out(self._attend(x, rotation, kv, batch))

    def unsummed(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Unsummed:
        """The same, for adding to a `Residual`."""
        return self._out.unsummed(self._attend(x, rotation, kv, batch))

    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Store the rows and attend: `[rows, this rank's heads x head_dim]`."""
        kernels, heads = self._kernels, self._heads
        self.store(x, rotation, kv, batch)
        query_input = x
        for step in self._narrow or ():
            query_input = step(query_input)
        chosen = None
        if self._indexer:
            chosen = self._indexer.choose(x, query_input, rotation, kv, batch)
        queries = kernels.absorb(self._queries(query_input), rotation, heads, batch)
        return kernels.expand(kernels.attend(queries, chosen, heads, kv, batch), heads)

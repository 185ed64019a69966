"""Grouped-query attention, split by query head, over paged KV."""

from dataclasses import replace

import torch
from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import head_share
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.layers.linear import ColumnParallel, RowParallel
from dist_specdec.layers.shard import Shard


class Rotary:
    def __init__(self, shard: Shard, rope: Rope) -> None:
        self._kernels, self._scale = shard.kernels, rope.scale
        self._frequencies = torch.tensor(
            rope.frequencies, dtype=torch.float32, device=shard.kernels.device
        )

    def __call__(self, batch: Batch) -> Tensor:
        return self._kernels.rotation(batch.positions, self._frequencies, self._scale)


class Projection:
    """Queries, keys and values. Either the queries or the other two may be left out."""

    def __init__(
        self,
        shard: Shard,
        module: str,
        shape: AttentionShape,
        eps: float,
        queries: bool = True,
        keys: bool = True,
    ) -> None:
        def norm(name: str, wanted: bool) -> Tensor | None:
            return shard.vector(f"{module}.{name}") if wanted and shape.head_norms else None

        own, kv = head_share(shape, shard.group.rank, shard.group.size)
        own, kv = own if queries else range(0), kv if keys else range(0)
        parts = {"q_proj": own, "k_proj": kv, "v_proj": range(0) if shape.values_from_keys else kv}
        outputs = {f"{module}.{name}": _features(shape, h) for name, h in parts.items() if h}
        self._kernels, self._linear = shard.kernels, ColumnParallel(shard, outputs)
        self.heads = Heads(shape, own, kv, norm("q_norm", queries), norm("k_norm", keys), eps)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Write the rows' keys and values; return their queries."""
        return self._kernels.store_kv(self._linear(x), rotation, self.heads, kv, batch)


class Attention:
    def __init__(
        self, shard: Shard, module: str, shape: AttentionShape, eps: float, writes: bool = True
    ) -> None:
        """Unless it `writes`, or if it borrows, something else fills the cache that it reads."""
        self._kernels = shard.kernels
        queries, kv = head_share(shape, shard.group.rank, shard.group.size)
        self.store = Projection(shard, module, shape, eps, keys=writes and shape.borrows is None)
        self._out = RowParallel(shard, f"{module}.o_proj", _features(shape, queries))
        self._heads = replace(self.store.heads, kv=kv)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        queries = self.store(x, rotation, kv, batch)
        return self._out(self._kernels.attend(queries, self._heads, kv, batch))


def _features(shape: AttentionShape, heads: range) -> range:
    return range(heads.start * shape.head_dim, heads.stop * shape.head_dim)

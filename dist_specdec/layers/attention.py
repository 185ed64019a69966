"""Grouped-query attention, split by query head, over paged KV."""

import torch
from torch import Tensor

from dist_specdec.kernels.interface import Batch, Heads, PagedKv
from dist_specdec.layers.linear import ColumnParallel, RowParallel
from dist_specdec.layers.shard import Shard
from dist_specdec.spec.shapes import AttentionShape, Rope
from dist_specdec.spec.sharding import head_share


class Rotary:
    def __init__(self, shard: Shard, rope: Rope) -> None:
        self._kernels, self._scale = shard.kernels, rope.scale
        self._frequencies = torch.tensor(
            rope.frequencies, dtype=torch.float32, device=shard.kernels.device
        )

    def __call__(self, batch: Batch) -> Tensor:
        return self._kernels.rotation(batch.positions, self._frequencies, self._scale)


class Attention:
    def __init__(self, shard: Shard, module: str, shape: AttentionShape, eps: float) -> None:
        self._kernels = shard.kernels
        queries, kv = head_share(shape, shard.group.rank, shard.group.size)

        def features(heads: range) -> range:
            return range(heads.start * shape.head_dim, heads.stop * shape.head_dim)

        def norm(name: str) -> Tensor | None:
            return shard.vector(f"{module}.{name}") if shape.head_norms else None

        outputs = {f"{module}.q_proj": features(queries), f"{module}.k_proj": features(kv)}
        if not shape.values_from_keys:
            outputs[f"{module}.v_proj"] = features(kv)
        self._qkv = ColumnParallel(shard, outputs)
        self._out = RowParallel(shard, f"{module}.o_proj", features(queries))
        self._heads = Heads(shape, queries, kv, norm("q_norm"), norm("k_norm"), eps)

    def store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Write the rows' keys and values; return their queries."""
        return self._kernels.store_kv(self._qkv(x), rotation, self._heads, kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        queries = self.store(x, rotation, kv, batch)
        return self._out(self._kernels.attend(queries, self._heads, kv, batch))

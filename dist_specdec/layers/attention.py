"""Grouped-query attention, split by query head, over paged KV."""

from dataclasses import replace

import torch
from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import head_share
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv, Unsummed
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


class Rotary:
    """RoPE's angles for a batch, as `[rows, cos | sin]`. Layers with the same RoPE share them."""

    def __init__(self, shard: Shard, rope: Rope) -> None:
        self._kernels = shard.kernels
        self._scale = rope.scale
        self._frequencies = torch.tensor(
            rope.frequencies, dtype=torch.float32, device=shard.kernels.device
        )

    def __call__(self, batch: Batch) -> Tensor:
        return self._kernels.rotation(batch.positions, self._frequencies, self._scale)


class QkvProjection:
    """The first half of attention: this rank's queries, keys and values, normed and rotated.

    Either the queries, or the keys and values, may be left out.
    """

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
            return shard.tensor(f"{module}.{name}.weight") if wanted and shape.head_norms else None

        wanted = {"q_proj": queries, "k_proj": keys, "v_proj": keys and not shape.values_from_keys}
        self._kernels = shard.kernels
        self._linear = Linear(shard, *(f"{module}.{name}" for name in wanted if wanted[name]))
        query_heads, kv_heads = head_share(shape, shard.group.rank, shard.group.size)
        self.heads = Heads(
            shape=shape,
            queries=query_heads if queries else range(0),
            kv=kv_heads if keys else range(0),
            q_norm=norm("q_norm", queries),
            k_norm=norm("k_norm", keys),
            eps=eps,
        )

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Write each row's keys and values at its position in the cache; return the queries."""
        qkv = self._linear.unsummed(x)
        return self._kernels.sum_and_store_kv(qkv, rotation, self.heads, kv, batch)


class Attention:
    """One attention block, `[rows, inputs]` to `[rows, hidden]`, for prefill and decoding alike."""

    def __init__(
        self, shard: Shard, module: str, shape: AttentionShape, eps: float, writes: bool = True
    ) -> None:
        """Unless it `writes`, or if it borrows, something else fills the cache that it reads."""
        self._kernels = shard.kernels
        self.store = QkvProjection(shard, module, shape, eps, keys=writes and shape.borrows is None)
        self._out = RowParallelLinear(shard, f"{module}.o_proj")
        _, kv_heads = head_share(shape, shard.group.rank, shard.group.size)
        self._heads = replace(self.store.heads, kv=kv_heads)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self._kernels.summed(self.unsummed(x, rotation, kv, batch))

    def unsummed(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Unsummed:
        """The same, for adding to a `Residual`."""
        queries = self.store(x, rotation, kv, batch)
        return self._out.unsummed(self._kernels.attend_and_round(queries, self._heads, kv, batch))

"""Grouped-query attention over paged KV, split by query head, and what all attention shares."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv, Unsummed
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


class Rotary:
    """RoPE's angles for a batch, as `[rows, cos | sin]`. Layers with the same RoPE share them.

    Only attention reads them, so under `attention_dp` they are for this rank's group's rows.
    """

    def __init__(self, shard: Shard, rope: Rope) -> None:
        self._kernels = shard.kernels
        self._attention_group = shard.attention_group
        self._scale = rope.scale
        self._frequencies = torch.tensor(
            rope.frequencies, dtype=torch.float32, device=shard.kernels.device
        )

    def __call__(self, batch: Batch) -> Tensor:
        if self._attention_group:
            batch = self._attention_group.own_rows(batch, self._kernels).batch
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
        query_heads, kv_heads = shard.heads(shape)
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


class AttentionBlock(ABC):
    """One attention block of any kind, `[rows, inputs]` to `[rows, hidden]`.

    It serves prefill and decoding alike. Under `attention_dp` a subclass sees only the rows of this
    rank's group, and the output projection's all-reduce brings in the others.
    """

    def __init__(self, shard: Shard, module: str) -> None:
        self._kernels = shard.kernels
        self._attention_group = shard.attention_group
        self._out = RowParallelLinear(shard, f"{module}.o_proj")

    @abstractmethod
    def _store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        """Write these rows to the cache."""

    @abstractmethod
    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """Store these rows and attend, giving an operand `[rows, this rank's heads x head_dim]`."""

    def store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        """Only write to the cache, for rows whose output nothing reads."""
        if self._attention_group:
            own = self._attention_group.own_rows(batch, self._kernels)
            x, batch = self._rows_of(x, own.rows), own.batch
        self._store(x, rotation, kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self._kernels.summed(self.unsummed(x, rotation, kv, batch))

    def unsummed(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Unsummed:
        """The same, for adding to a `Residual`."""
        if self._attention_group is None:
            return self._out.unsummed(self._attend(x, rotation, kv, batch))
        own = self._attention_group.own_rows(batch, self._kernels)
        attended = self._attend(self._rows_of(x, own.rows), rotation, kv, own.batch)
        return self._out.of_all_groups(attended, own.places)

    def _rows_of(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._kernels.partition.gather(x[None], rows)[0]


class Attention(AttentionBlock):
    """A block of grouped-query attention."""

    def __init__(
        self, shard: Shard, module: str, shape: AttentionShape, eps: float, writes: bool = True
    ) -> None:
        """Unless it `writes`, or if it borrows, something else fills the cache that it reads."""
        super().__init__(shard, module)
        self._qkv = QkvProjection(shard, module, shape, eps, keys=writes and shape.borrows is None)
        _, kv_heads = shard.heads(shape)
        self._heads = replace(self._qkv.heads, kv=kv_heads)

    def _store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        self._qkv(x, rotation, kv, batch)

    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        queries = self._qkv(x, rotation, kv, batch)
        return self._kernels.attend_and_round(queries, self._heads, kv, batch)

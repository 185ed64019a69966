"""The embedding and the output head, split by token."""

import torch
from torch import Tensor

from dist_specdec.layers.shard import Shard
from dist_specdec.spec.shapes import ModelShape


class Vocabulary:
    """`ids` are the target ids of the head's rows on all ranks; `mine` is this rank's part."""

    def __init__(
        self, shard: Shard, shape: ModelShape, ids: Tensor | None = None, scale: float = 1.0
    ) -> None:
        kernels = self._kernels = shard.kernels
        self._group, self._scale, self._cap = shard.group, scale, shape.soft_cap
        self.ids = (torch.arange(shape.vocab) if ids is None else ids).to(kernels.device)
        self.mine = shard.share(len(self.ids))
        held = shard.share(shape.vocab)
        self._first = held.start
        table = shard.matrix("embed_tokens", held)
        tied = shape.tied_head and held == self.mine
        head_name = "embed_tokens" if shape.tied_head else "lm_head"
        head = table if tied else shard.matrix(head_name, self.mine)
        self._head = kernels.pack(head, shard.quantize)
        self._table = kernels.pack_table(table, self._head if tied else None)

    def embed(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, hidden]`."""
        part = self._kernels.embed(tokens, self._table, self._first, self._scale)
        return self._kernels.all_reduce(part, self._group)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden]` to `[rows, len(mine)]`."""
        logits = self._kernels.linear(hidden, self._head)
        return self._kernels.soft_cap(logits, self._cap) if self._cap else logits

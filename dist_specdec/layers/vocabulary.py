"""The embedding and the output head, split by token."""

from functools import cache

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.layers.shard import Shard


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
        head = "embed_tokens" if shape.tied_head else "lm_head"
        read = cache(shard.matrix) if shape.tied_head else shard.matrix  # a tied one is read once
        self._head = shard.once(
            [head],
            ("head", self.mine, shard.quantize),
            lambda: kernels.pack(read(head, self.mine), shard.quantize),
        )
        twin = self._head if shape.tied_head and held == self.mine else None
        self._table = shard.once(
            ["embed_tokens"],
            ("table", held),
            lambda: kernels.pack_table(read("embed_tokens", held), twin),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, hidden]`."""
        part = self._kernels.embed(tokens, self._table, self._first, self._scale)
        return self._kernels.all_reduce(part, self._group)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden]` to `[rows, len(mine)]`."""
        logits = self._kernels.linear(hidden, self._head)
        return self._kernels.soft_cap(logits, self._cap) if self._cap else logits

"""The embedding and the output head, split by token."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.summation import in_rank_order
from dist_specdec.config.tensors import EMBEDDING
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.layers.shard import Shard


class Vocabulary:
    """A model's embedding and output head. Each rank holds some tokens' rows of both."""

    def __init__(
        self, shard: Shard, shape: ModelShape, ids: Tensor | None = None, scale: float = 1.0
    ) -> None:
        """`ids` are the target's ids of the head's first rows; any rows past those go unused.

        `scale` multiplies the embedding.
        """
        kernels = self._kernels = shard.kernels
        self._group = shard.group
        self._scale = scale
        self._cap = shape.soft_cap
        self.ids = (torch.arange(shape.vocab) if ids is None else ids).to(kernels.device)

        head = "embed_tokens" if shape.tied_head else "lm_head"
        whole_head = shard.spec(head).split
        assert whole_head
        used = replace(whole_head, blocks=len(self.ids))
        rows_by_rank = [used.held(rank, shard.group.size) for rank in range(shard.group.size)]
        head_rows = rows_by_rank[shard.group.rank]
        self.local_ids = self.ids[head_rows.start : head_rows.stop]  # of this rank's logits
        self.widths = [len(rows) for rows in rows_by_rank]  # of each rank's logits
        [(table_rows,)] = shard.slices(EMBEDDING)
        self._first = table_rows.start

        def matrix(module: str, rows: range) -> Tensor | Quantized:
            return shard.weights.matrix(f"{module}.weight", kernels.dtype, rows)

        read = cache(matrix) if shape.tied_head else matrix  # a tied one is read once
        self._head = shard.once(
            [head],
            (type(self).__name__, head_rows, shard.quantize),
            lambda: self.pack_head(shard, read(head, head_rows)),
        )
        twin = self._head if shape.tied_head and table_rows == head_rows else None
        self._table = shard.once(
            ["embed_tokens"],
            "table",
            lambda: kernels.pack_table(read("embed_tokens", table_rows), twin),
        )

    def pack_head(self, shard: Shard, weight: Tensor | Quantized) -> Any:
        """This rank's rows of the head, in the form that `logits` reads."""
        return shard.kernels.pack(weight, shard.quantize)

    def embed(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, hidden]`."""
        part = self._kernels.embed(tokens, self._table, self._first, self._scale)
        # One rank has each token and the others give zeros, so any order has the same result.
        return self._kernels.all_reduce(part[None], self._group, in_rank_order(self._group.size))

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden]` to `[rows, len(local_ids)]`."""
        logits = self._kernels.linear(hidden, self._head)
        return self._kernels.soft_cap(logits, self._cap) if self._cap else logits

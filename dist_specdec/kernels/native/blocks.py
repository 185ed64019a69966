"""`BlockKernels` over blocks.c. Arguments come in the order of its structs."""

import torch
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.blocks import BlockKernels, Codebooks
from dist_specdec.kernels.native.calls import Caller


class NativeBlocks(BlockKernels):
    """The block drafters' kernels in C. A row is one thread's work."""

    def __init__(self, call: Caller) -> None:
        self._call = call

    def convolve(self, x: Tensor, base: Tensor, changes: Tensor, batch: Batch) -> Tensor:
        y = self._call.empty(*x.shape)
        tensors = y, x, base, changes.data_ptr(), batch.positions, batch.anchors
        lags = len(base)
        sizes = *x.shape, lags, changes.shape[1] // lags, changes.stride(0)
        self._call("convolve", *tensors, *sizes, parts=self._parts(y))
        return y

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None) -> Tensor:
        y = self._call.empty(*x.shape)
        self._call("blend", y, gate, x, other, y.numel(), parts=1)
        return y

    def top_keys(self, logits: Tensor, first: int, count: int) -> Tensor:
        keys = torch.empty(len(logits), count, dtype=torch.int64)
        self._call("top_keys", keys, logits, *logits.shape, first, count, parts=self._parts(keys))
        return keys

    def merge_keys(self, keys: Tensor) -> Tensor:
        merged = torch.empty(keys.shape[1:], dtype=torch.int64)
        self._call("merge_keys", merged, keys, *keys.shape, parts=1)
        return merged

    def rescore(
        self,
        keys: Tensor,
        states: Tensor,
        rows: Tensor,
        previous: Tensor,
        codebooks: Codebooks,
        tokens: range,
    ) -> Tensor:
        logits = self._call.empty(len(rows), len(tokens))
        tensors = logits, keys, states, rows, previous, *codebooks
        entries = *codebooks.successors.shape, codebooks.successors.element_size()
        sizes = *logits.shape, tokens.start, keys.shape[1]
        self._call("rescore", *tensors, *entries, *sizes, parts=self._parts(logits))
        return logits

    def score_clusters(
        self, x: Tensor, clusters: Tensor, members: Tensor, head: Tensor, first: int
    ) -> Tensor:
        logits = self._call.empty(len(x), len(head))
        sizes = *clusters.shape, members.shape[1], *head.shape, head.element_size()
        self._call("score_clusters", logits, x, clusters, members, head, *sizes, first)
        return logits

    def _parts(self, output: Tensor) -> int:
        """How many parts to cut the work on this output into."""
        return min(len(output), self._call.threads)

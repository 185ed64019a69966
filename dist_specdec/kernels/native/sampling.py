"""`SamplingKernels` over sampling.c. Arguments come in the order of its structs."""

import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.sampling import Columns, SamplingKernels, gather_logits
from dist_specdec.kernels.tree import DraftTree

_SCRATCH_FLOATS = 4  # for each column: an int64 key for top-k, its score, and its biased logit


class NativeSampling(SamplingKernels):
    """The sampler in C. A row is one thread's work, and on one rank all rows are one call."""

    def __init__(self, kernels: Kernels, call: Caller) -> None:
        self._kernels = kernels
        self._call = call

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        self._pick(tokens, 1, logits, columns, tree, nodes, tallies, biases)
        return tokens

    def best(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        choices = torch.empty(len(logits), 2 * CHOICES, dtype=torch.int32)
        self._pick(choices, CHOICES, logits, columns, tree, nodes, tallies, biases)
        return choices

    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        self._call("tally_accepted", *_tree(tree, tallies), chosen, chosen.shape[0], parts=1)

    def _pick(
        self,
        result: Tensor,
        count: int,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None,
    ) -> None:
        """Fill in `sample`'s result if `count` is 1, and `best`'s if it is `CHOICES`."""
        group, ids, rows = columns.group, columns.ids, len(logits)
        keys = None
        if group.size > 1 and tree.truncates:
            logits = self._whole_rows(logits, columns)
        elif group.size > 1:
            ids = columns.local_ids
            keys = torch.empty(rows, count, dtype=torch.int64)
        width = logits.shape[1]
        parts = min(rows, self._call.threads)
        scratch = self._call.empty(parts, _SCRATCH_FLOATS * width)
        masks = tree.masks, 0 if tree.masks is None else tree.masks.shape[1]
        picks = *_tree(tree, tallies), result, nodes, rows, count
        inputs = logits, ids, biases, *masks, width
        self._call("sample", *picks, keys, scratch, *inputs, parts=parts)
        if keys is not None:
            gathered = self._kernels.all_gather(keys, group)
            self._call("best_of_ranks", *picks, gathered, group.size, parts=1)

    def _whole_rows(self, logits: Tensor, columns: Columns) -> Tensor:
        """All ranks' logits side by side: `[rows, all columns]`."""
        parts = gather_logits(self._kernels, logits, columns)
        whole = self._call.empty(len(logits), len(columns.ids))
        first = 0
        for rank, width in enumerate(columns.widths):
            self._kernels.copy_rows(whole[:, first : first + width], parts[rank, :, :width])
            first += width
        return whole


def _tree(tree: DraftTree, tallies: Tensor) -> tuple[Tensor | int, ...]:
    """The fields of sampling.c's `Tree`."""
    return tree.tokens, tree.parents, tree.settings, tallies, tallies.shape[1]

"""`SamplingKernels` over the Triton kernels. truncation.py says how tokens are dropped."""

from typing import Any

import torch
from torch import Tensor

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.sampling import Columns, SamplingKernels, gather_logits
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.kernels.triton import scoring, truncation
from dist_specdec.kernels.triton.histograms import HISTOGRAM_WORDS, fill_histograms
from dist_specdec.kernels.triton.launching import Launch, blocks, power_of_two
from dist_specdec.kernels.triton.nodes import tally_accepted

_BLOCK = 2048  # columns a program, so that one row of 262,144 is a full wave
# A fused multiply-add would round the penalties otherwise than the other backends do.
_OPTIONS: dict[str, Any] = {"BLOCK": _BLOCK, "num_warps": 8, "enable_fp_fusion": False}


class TritonSampling(SamplingKernels):
    """The sampler in Triton: two launches, three among several ranks, and four to truncate."""

    def __init__(self, kernels: Kernels, launch: Launch) -> None:
        self._kernels = kernels
        self._launch = launch

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
    ) -> Tensor:
        if tree.truncates:
            return self._sample_whole_rows(logits, columns, tree, nodes, tallies)
        group, ids = columns.group, columns.local_ids
        keys = self._score(logits[None], (len(ids),), ids, tree, nodes, tallies)
        rows, count = keys.shape
        chosen = keys.new_empty(rows, dtype=torch.int32)
        best = keys.new_empty(rows)
        room = power_of_two(count)
        self._launch(scoring.best_of_blocks, (rows,), chosen, best, keys, ids, count, ROOM=room)
        if group.size > 1:
            gathered = self._kernels.all_gather(best, group)
            room = power_of_two(group.size)
            self._launch(scoring.best_of_ranks, (rows,), chosen, gathered, group.size, ROOM=room)
        return chosen

    def best(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
    ) -> Tensor:
        raise NotImplementedError

    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        self._launch(tally_accepted, (len(chosen),), *_tree(tree, tallies), chosen, num_warps=1)

    def _sample_whole_rows(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
    ) -> Tensor:
        """`sample` with truncation, for which every rank works on all the columns."""
        ids, rows = columns.ids, len(logits)
        count = blocks(len(ids), _BLOCK)
        scores = logits.new_empty(rows, count * _BLOCK)
        histograms = logits.new_empty(rows, HISTOGRAM_WORDS.value, dtype=torch.int64)
        parts = gather_logits(self._kernels, logits, columns)
        keys = self._score(parts, columns.widths, ids, tree, nodes, tallies, scores, histograms)

        options = _OPTIONS | {"ROOM": power_of_two(count)}
        scored = histograms, scores, keys
        settings = nodes, tree.settings
        self._launch(fill_histograms, keys.shape, *scored, len(ids), *settings, **options)
        noisy_keys = torch.empty_like(keys)
        lists = torch.empty_like(scores, dtype=torch.int32)
        sifted = noisy_keys, lists, *scored, ids, *settings
        self._launch(truncation.sift_blocks, keys.shape, *sifted, **options)
        chosen = logits.new_empty(rows, dtype=torch.int32)
        self._launch(truncation.settle_row, (rows,), chosen, *sifted, count, **options)
        return chosen

    def _score(
        self,
        parts: Tensor,
        widths: tuple[int, ...],
        ids: Tensor,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        scores: Tensor | None = None,
        histograms: Tensor | None = None,
    ) -> Tensor:
        """Each block's best key, `[rows, blocks]`, from logits as `[ranks, rows, widths[0]]`."""
        keys = parts.new_empty(parts.shape[1], blocks(len(ids), _BLOCK), dtype=torch.int64)
        self._launch(
            scoring.score_blocks,
            keys.shape,
            *(keys, scores, histograms, parts, ids, len(ids), nodes),
            *_tree(tree, tallies),
            *(tree.masks, 0 if tree.masks is None else tree.masks.shape[1]),
            WIDTHS=tuple(widths),
            HISTOGRAM_WORDS=HISTOGRAM_WORDS.value,
            **_OPTIONS,
        )
        return keys


def _tree(tree: DraftTree, tallies: Tensor) -> tuple[Tensor | int, ...]:
    """The tallies and the tree, as the kernels' arguments."""
    return tallies, tallies.shape[1], tree.tokens, tree.parents, tree.settings

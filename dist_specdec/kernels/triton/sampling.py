"""`SamplingKernels` over the Triton kernels. truncation.py says how tokens are dropped."""

from typing import Any

import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES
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
_SETTLING_REGISTERS = 192  # a thread; left to itself, the assembler stops at 128 and spills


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
        biases: Tensor | None = None,
    ) -> Tensor:
        chosen = logits.new_empty(len(logits), dtype=torch.int32)
        pick = self._pick_from_whole_rows if tree.truncates else self._pick
        pick(chosen, 1, logits, columns, tree, nodes, tallies, biases)
        return chosen

    def best(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        choices = logits.new_empty(len(logits), 2 * CHOICES, dtype=torch.int32)
        pick = self._pick_from_whole_rows if tree.truncates else self._pick
        pick(choices, CHOICES, logits, columns, tree, nodes, tallies, biases)
        return choices

    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        self._launch(tally_accepted, (len(chosen),), *_tree(tree, tallies), chosen, num_warps=1)

    def _pick(
        self,
        picks: Tensor,
        count: int,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None,
    ) -> None:
        """Fill in `sample`'s result if `count` is 1, and `best`'s if it is `CHOICES`."""
        group, ids = columns.group, columns.local_ids
        keys = self._score(count, logits[None], (len(ids),), ids, tree, nodes, tallies, biases)
        rows, row_blocks, _ = keys.shape
        leaders = keys.new_empty(rows, count)
        settings = nodes, tree.settings
        self._launch(
            scoring.best_of_blocks,
            (rows,),
            *(picks, leaders, keys, ids, *settings, row_blocks),
            ROOM=power_of_two(row_blocks),
            COUNT=count,
        )
        if group.size > 1:
            self._launch(
                scoring.best_of_ranks,
                (rows,),
                *(picks, self._kernels.all_gather(leaders, group), *settings, group.size),
                ROOM=power_of_two(group.size),
                COUNT=count,
            )

    def _pick_from_whole_rows(
        self,
        picks: Tensor,
        count: int,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None,
    ) -> None:
        """`_pick` with truncation, for which every rank works on all the columns."""
        ids, rows = columns.ids, len(logits)
        row_blocks = blocks(len(ids), _BLOCK)
        scores = logits.new_empty(rows, row_blocks * _BLOCK)
        histograms = logits.new_empty(rows, HISTOGRAM_WORDS.value, dtype=torch.int64)
        parts = gather_logits(self._kernels, logits, columns), columns.widths
        keys = self._score(count, *parts, ids, tree, nodes, tallies, biases, scores, histograms)

        grid = rows, row_blocks
        options = _OPTIONS | {"ROOM": power_of_two(row_blocks), "COUNT": count}
        scored = histograms, scores, keys
        settings = nodes, tree.settings
        self._launch(fill_histograms, grid, *scored, len(ids), *settings, **options)
        noisy_keys = torch.empty_like(keys)
        lists = torch.empty_like(scores, dtype=torch.int32)
        sifted = noisy_keys, lists, *scored, ids, *settings
        self._launch(truncation.sift_blocks, grid, *sifted, **options)
        options["maxnreg"] = _SETTLING_REGISTERS
        self._launch(truncation.settle_row, (rows,), picks, *sifted, row_blocks, **options)

    def _score(
        self,
        count: int,
        parts: Tensor,
        widths: tuple[int, ...],
        ids: Tensor,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None,
        scores: Tensor | None = None,
        histograms: Tensor | None = None,
    ) -> Tensor:
        """Each block's best keys, `[rows, blocks, count]`, from `[ranks, rows, widths[0]]`."""
        grid = parts.shape[1], blocks(len(ids), _BLOCK)
        keys = parts.new_empty(*grid, count, dtype=torch.int64)
        self._launch(
            scoring.score_blocks,
            grid,
            *(keys, scores, histograms, parts, ids, len(ids), nodes, biases),
            *_tree(tree, tallies),
            *(tree.masks, 0 if tree.masks is None else tree.masks.shape[1]),
            WIDTHS=tuple(widths),
            COUNT=count,
            HISTOGRAM_WORDS=HISTOGRAM_WORDS.value,
            **_OPTIONS,
        )
        return keys


def _tree(tree: DraftTree, tallies: Tensor) -> tuple[Tensor | int, ...]:
    """The tallies and the tree, as the kernels' arguments."""
    return tallies, tallies.shape[1], tree.tokens, tree.parents, tree.settings

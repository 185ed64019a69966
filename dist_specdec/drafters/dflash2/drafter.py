"""DFlash 2. One block pass gives each depth a few candidates, which are ranked for each parent."""

from functools import partial

import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.dflash.backbone import Backbone
from dist_specdec.drafters.dflash.walk import Walk, lay_out_walk
from dist_specdec.drafters.dflash2.config import CODEBOOKS, DFlash2Settings
from dist_specdec.drafters.dflash2.layer import ConvolvingLayer
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.blocks import Codebooks
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.sampler import turns


class DFlash2:
    """Drafts a block in one pass, and then chooses its tokens a depth at a time.

    The sampler sees the selector's scores as logits, with -inf for every other token. So the
    target's noise and the request's settings apply as they do for any drafter.
    """

    def __init__(self, setup: DrafterSetup[DFlash2Settings]) -> None:
        shard = setup.shard
        self._kernels = shard.kernels
        self._group = shard.group
        self._count = setup.draft.settings.candidates
        self._backbone = Backbone(setup, ConvolvingLayer)
        self._tokens = self._backbone.head_rows  # its head's rows are numbered as the target's ids
        self._projection = Linear(shard, "candidate_selector.hidden_projection")
        self._codebooks = Codebooks(
            *(shard.tensor(name, shard.kernels.dtype) for name in CODEBOOKS)
        )
        self._grower = Grower(setup, self._backbone.vocabulary)

    def prepare(self, layout: Layout) -> Walk | None:
        block = self._backbone.prepare(layout)
        return lay_out_walk(layout, block) if block else None

    def propose(self, tables: Walk, tree: DraftTree) -> None:
        take_rows = self._kernels.take_rows
        hidden = take_rows(self._backbone.run(tables.block), tables.block.predicting)
        candidates, states = self._candidates(hidden), self._projection(hidden)
        for level, rows in zip(tables.levels, tables.rows, strict=True):
            previous = take_rows(tree.tokens, level.nodes)
            scores = partial(self._scores, candidates, states, rows, previous)
            self._grower.grow_from(tree, level, scores)

    def _candidates(self, hidden: Tensor) -> Tensor:
        """Each row's best tokens among all ranks', as `[rows, count]` sort keys."""
        kernels = self._kernels
        keys = hidden.new_empty(len(hidden), self._count, dtype=torch.int64)
        for turn in turns(len(hidden)):
            logits = self._backbone.logits(hidden[turn])
            best = kernels.blocks.top_keys(logits, self._tokens.start, self._count)
            kernels.copy_rows(keys[turn].view(torch.int32), best.view(torch.int32))
        if self._group.size == 1:
            return keys
        return kernels.blocks.merge_keys(kernels.all_gather(keys, self._group))

    def _scores(
        self, candidates: Tensor, states: Tensor, rows: Tensor, previous: Tensor, turn: slice
    ) -> Tensor:
        """The logits after some of a level's nodes."""
        return self._kernels.blocks.rescore(
            candidates, states, rows[turn], previous[turn], self._codebooks, self._tokens
        )

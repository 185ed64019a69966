"""Gemma 4's assistant. It writes no KV: its queries read the target's cache.

Every draft's row stands at the newest token's position, and sees the rows before that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout, Span
from dist_specdec.cache.levels import Level, level_at, rows_at, rows_each
from dist_specdec.drafters.assistant.centroids import CentroidVocabulary
from dist_specdec.drafters.assistant.config import AssistantSettings
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.gemma4.model import Gemma4Layer, embedding_scale


class AssistantTables(NamedTuple):
    """The assistant's tables for one round."""

    taps: Tensor  # each sequence's newest row of the `TapBuffer`'s ring
    levels: tuple[Level, ...]  # by depth
    batches: tuple[Batch, ...]  # the rows that read each level's nodes


class Assistant:
    """Drafts a depth a pass, from the newest token and the target's final state before it."""

    def __init__(self, setup: DrafterSetup[AssistantSettings]) -> None:
        shard, draft, cache = setup.shard, setup.draft, setup.cache
        shape = draft.checkpoint.shape
        backbone = shard.spec("post_projection").shape[0]  # the target's width
        self._kernels = shard.kernels
        self._taps = setup.taps
        self._pre = Linear(shard, "pre_projection")
        self._post = Linear(shard, "post_projection")
        self._layers = [
            (Gemma4Layer(shard, shape, index), layer.rope, cache.layers[index])
            for index, layer in enumerate(shape.layers)
        ]
        self._rotaries = {layer.rope: Rotary(shard, layer.rope) for layer in shape.layers}
        self._norm = RmsNorm(shard, "norm", shape.eps)
        scale = draft.settings.embedding_scale or embedding_scale(backbone, shard.kernels.dtype)
        ids = torch.arange(min(shard.spec("lm_head").shape[0], setup.target_vocab))
        self._vocabulary = (
            CentroidVocabulary(shard, shape, ids, scale, chosen)
            if (chosen := draft.settings.chosen_clusters)
            else Vocabulary(shard, shape, ids, scale)
        )
        self._grower = Grower(setup, self._vocabulary)
        self._run = shard.replayable(self._forward)

    def prepare(self, layout: Layout) -> AssistantTables | None:
        """It has nothing to catch up on, and needs only the newest tap of each sequence."""
        if not layout.drafting:
            return None
        newest = [Span(w.slot, range(w.draft_end - 1, w.draft_end)) for w in layout.drafting]
        depths = range(layout.chain)
        return AssistantTables(
            taps=layout.table(self._taps.rows(newest), 1),
            levels=tuple(level_at(layout, depth) for depth in depths),
            batches=tuple(_batch(layout, depth) for depth in depths),
        )

    def propose(self, tables: AssistantTables, tree: DraftTree) -> None:
        grower = self._grower
        states = self._kernels.take_rows(self._taps.ring, tables.taps)
        for level, batch in zip(tables.levels, tables.batches, strict=True):
            if not grower.goes_on(tree, level):
                break
            grower.feed(batch, tree, level)
            hidden, states = self._run(batch, grower.inherit(states, tree, level))
            grower.grow(tree, level, hidden)

    def _forward(self, batch: Batch, states: Tensor) -> tuple[Tensor, Tensor]:
        """The output head's input, and what stands in for the target's state in the next pass."""
        rotations = {rope: rotary(batch) for rope, rotary in self._rotaries.items()}
        inputs = self._kernels.concat([self._vocabulary.embed(batch.tokens), states])
        x = Residual(self._kernels, self._pre(inputs))
        for layer, rope, kv in self._layers:
            x = layer.advance(x, rotations[rope], kv, batch)
        hidden = x.normed(self._norm)
        return hidden, self._post(hidden)


def _batch(layout: Layout, depth: int) -> Batch:
    """The rows that read the nodes at `depth`. Their tokens are yet to come."""
    rows = [
        BatchRow(0, work.draft_end, work.slot, horizon=work.draft_end - 1)
        for work in rows_at(layout, depth)
    ]
    return layout.batch_of_rows(rows, rows_each(layout, depth))

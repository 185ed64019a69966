"""A block drafter's one pass a round: over the newest token (its anchor) and a run of masks.

The cache's committed rows hold keys and values made straight from the target's taps. A block
writes its own past them, and the next catch-up overwrites those.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.drafters.common.backlog import divide_lag, runs_of
from dist_specdec.drafters.dflash.layer import BlockLayer
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import RowParallelLinear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work


class BlockTables(NamedTuple):
    """A `Backbone`'s tables for one round. Blocks come in the order of `Layout.drafting`."""

    context: Batch  # the committed rows to catch up on
    taps: Tensor  # their rows of the `TapBuffer`'s ring
    blocks: Batch
    anchors: Tensor  # the first row of each of `blocks`
    predicting: Tensor  # the rows of `blocks` whose logits give drafts: each chain's, by depth


class Backbone:
    """The model that DFlash, DSpark and DFlash 2 share. They differ in how they choose drafts."""

    def __init__(self, setup: DrafterSetup, layer: type[BlockLayer]) -> None:
        shard, draft = setup.shard, setup.draft
        shape, settings = draft.checkpoint.shape, draft.settings
        self._kernels = shard.kernels
        self._settings = settings
        self._draft = draft
        self._taps = setup.taps
        self._fc = RowParallelLinear(shard, "fc")
        self._hidden_norm = RmsNorm(shard, "hidden_norm", shape.eps)
        self._layers = [layer(setup, index) for index in range(len(shape.layers))]
        self._rotary = Rotary(shard, shape.layers[0].rope)
        self._norm = RmsNorm(shard, "norm", shape.eps)
        ids = torch.tensor(settings.target_ids)
        self.vocabulary = Vocabulary(shard, shape, ids, settings.embedding_scale)
        first = sum(self.vocabulary.widths[: shard.group.rank])
        self.head_rows = range(first, first + len(self.vocabulary.local_ids))  # this rank's
        self._run_context = shard.replayable(self._context)
        self._run_blocks = shard.replayable(self._blocks)

    def prepare(self, layout: Layout) -> BlockTables | None:
        """As `Drafter.prepare`."""
        backlog, recent, most = divide_lag(layout, self._draft)
        if backlog:
            batch = Batch.of_runs(runs_of(backlog, layout, 0), self._kernels.device)
            self._run_context(batch, self._taps.take(backlog)[:, self._fc.inputs].contiguous())
        if not recent:
            return None
        blocks: list[BatchRow] = []
        anchors: list[int] = []
        predicting: list[int] = []
        for work in layout.drafting:
            anchors.append(len(blocks))
            first = len(blocks) + self._settings.first_row
            predicting += range(first, first + work.chain)
            blocks += self._block(work, layout.sequences[work.slot].tokens[work.draft_end])
        return BlockTables(
            context=layout.batch_of_runs(runs_of(recent, layout, 0), most),
            taps=layout.table(self._taps.rows(recent), most),
            blocks=layout.batch_of_rows(blocks, self._draft.block),
            anchors=layout.table(anchors, 1),
            predicting=layout.table(predicting, layout.chain),
        )

    def run(self, tables: BlockTables) -> Tensor:
        """Catch up, and give the final state of every row of the blocks: `[rows, hidden]`."""
        taps = self._kernels.take_rows(self._taps.ring[:, self._fc.inputs], tables.taps)
        self._run_context(tables.context, taps)
        (hidden,) = self._run_blocks(tables.blocks)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """From final states to `[rows, this rank's tokens]`."""
        if (multiplier := self._settings.output_multiplier) != 1:
            # The head is linear, so scaling its input scales the logits before they are capped.
            hidden = self._kernels.add(hidden, hidden, multiplier / 2)
        return self.vocabulary.logits(hidden)

    def _block(self, work: Work, newest_token: int) -> list[BatchRow]:
        """One sequence's block. Rows see those after them, so a shorter one would draft worse."""
        size = max(work.scratch, self._settings.first_row + work.chain)
        tokens = [newest_token] + [self._settings.mask_token] * (size - 1)
        anchor = work.draft_end
        return [
            BatchRow(token, position, work.slot, horizon=anchor + size - 1, anchor=anchor)
            for position, token in enumerate(tokens, anchor)
        ]

    def _context(self, batch: Batch, taps: Tensor) -> tuple[()]:
        """Write every layer's keys and values for committed rows, from the target's taps."""
        features = self._hidden_norm(self._fc(taps))
        rotation = self._rotary(batch)
        for layer in self._layers:
            layer.store(features, rotation, batch)
        return ()

    def _blocks(self, batch: Batch) -> tuple[Tensor]:
        x = Residual(self._kernels, self.vocabulary.embed(batch.tokens))
        rotation = self._rotary(batch)
        for layer in self._layers:
            x = layer(x, rotation, batch)
        return (x.normed(self._norm),)

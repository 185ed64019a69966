"""DFlash. One pass over the newest token and a run of masks proposes the whole chain.

The cache's committed rows hold keys and values made straight from the target's taps. A block
writes its own past them, and the next catch-up overwrites those.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.cache.levels import Level, all_levels
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.common.backlog import divide_lag, runs_of
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.dflash.config import DFlashSettings
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.attention import Attention, QkvProjection, Rotary
from dist_specdec.layers.linear import RowParallelLinear
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work


class _Anchored(Batch):
    """For attending only: every row stands at its block's anchor, where its window then ends."""

    def __init__(self, reach: Batch, anchors: Tensor) -> None:
        super().__init__(reach.data)
        self.positions = anchors

    @cached_property
    def runs(self) -> list[tuple[int, range]]:
        """A run for each row, since positions repeat."""
        rows = zip(self.slots.tolist(), self.positions.tolist(), strict=True)
        return [(slot, range(position, position + 1)) for slot, position in rows]


class _Layer:
    """Qwen3's layer, with keys and values projected apart from queries, which context rows lack."""

    def __init__(self, shard: Shard, shape: ModelShape, index: int, kv: PagedKv) -> None:
        name = f"layers.{index}"
        self._kv = kv
        attention = shard, f"{name}.self_attn", shape.layers[index], shape.eps
        self._keys = QkvProjection(*attention, queries=False)
        self._attention = Attention(*attention, writes=False)
        self._input_norm = RmsNorm(shard, f"{name}.input_layernorm", shape.eps)
        self._mlp_norm = RmsNorm(shard, f"{name}.post_attention_layernorm", shape.eps)
        self._mlp = GatedMlp(shard, f"{name}.mlp", shape.activation)

    def store(self, x: Tensor, rotation: Tensor, batch: Batch) -> None:
        """Write the keys and values of `x`."""
        self._keys(x, rotation, self._kv, batch)

    def __call__(self, x: Residual, rotation: Tensor, batch: Batch, reach: Batch) -> Residual:
        """Run blocks. Keys are written where `batch` says, and read as far as `reach` does."""
        normed = x.operand(self._input_norm)
        self.store(normed, rotation, batch)
        x = x.plus(self._attention.unsummed(normed, rotation, self._kv, reach))
        return x.plus(self._mlp.unsummed(x.operand(self._mlp_norm)))


class DFlashTables(NamedTuple):
    """DFlash's tables for one round."""

    context: Batch  # the committed rows to catch up on
    taps: Tensor  # their rows of the `TapBuffer`'s ring
    blocks: Batch
    predicting: Tensor  # the rows of `blocks` whose logits give drafts
    levels: Level


class DFlash:
    """Drafts a block at a time: the newest token (its anchor), and masks that see each other."""

    def __init__(self, setup: DrafterSetup[DFlashSettings]) -> None:
        shard, draft, cache = setup.shard, setup.draft, setup.cache
        shape, settings = draft.checkpoint.shape, draft.settings
        self._kernels = shard.kernels
        self._settings = settings
        self._eps = shape.eps
        self._draft = draft
        self._taps = setup.taps
        self._fc = RowParallelLinear(shard, "fc")
        self._hidden_norm = RmsNorm(shard, "hidden_norm", shape.eps)
        self._layers = [_Layer(shard, shape, index, kv) for index, kv in enumerate(cache.layers)]
        self._anchored = [settings.anchored and bool(layer.window) for layer in shape.layers]
        self._rotary = Rotary(shard, shape.layers[0].rope)
        # The head is linear, so scaling its input scales the logits.
        self._norm_weight = shard.tensor("norm.weight") * settings.output_multiplier
        ids = torch.tensor(settings.target_ids)
        self._vocabulary = Vocabulary(shard, shape, ids, settings.embedding_scale)
        self._grower = Grower(setup, self._vocabulary)
        self._run_context = shard.replayable(self._context)
        self._run_blocks = shard.replayable(self._blocks)

    def prepare(self, layout: Layout) -> DFlashTables | None:
        backlog, recent, most = divide_lag(layout, self._draft)
        if backlog:
            batch = Batch.of_runs(runs_of(backlog, layout, 0), self._kernels.device)
            self._run_context(batch, self._taps.take(backlog)[:, self._fc.inputs].contiguous())
        if not recent:
            return None
        blocks: list[BatchRow] = []
        predicting: list[int] = []
        for work in layout.drafting:
            first = len(blocks) + self._settings.first_row
            predicting += range(first, first + work.chain)
            blocks += self._block(work, layout.sequences[work.slot].tokens[work.draft_end])
        return DFlashTables(
            context=layout.batch_of_runs(runs_of(recent, layout, 0), most),
            taps=layout.table(self._taps.rows(recent), most),
            blocks=layout.batch_of_rows(blocks, self._draft.block),
            predicting=layout.table(predicting, layout.chain),
            levels=all_levels(layout),
        )

    def propose(self, tables: DFlashTables, tree: DraftTree) -> None:
        take_rows = self._kernels.take_rows
        taps = take_rows(self._taps.ring[:, self._fc.inputs], tables.taps)
        self._run_context(tables.context, taps)
        (hidden,) = self._run_blocks(tables.blocks)
        self._grower.grow(tree, tables.levels, take_rows(hidden, tables.predicting))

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
        """The output head's input for every row of the blocks."""
        x = Residual(self._kernels, self._vocabulary.embed(batch.tokens))
        rotation = self._rotary(batch)
        for index, layer in enumerate(self._layers):
            reach = batch.causal() if self._settings.causal[index] else batch
            if self._anchored[index]:
                reach = _Anchored(reach, batch.anchors)
            x = layer(x, rotation, batch, reach)
        return (self._kernels.rms_norm(x.value(), self._norm_weight, self._eps),)

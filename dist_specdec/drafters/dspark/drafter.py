"""DSpark. One block pass gives every depth's logits, and a Markov head fits them to each parent."""

from functools import partial

from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.dflash.backbone import Backbone
from dist_specdec.drafters.dflash.drafter import DFlash
from dist_specdec.drafters.dflash.layer import BlockLayer
from dist_specdec.drafters.dflash.walk import Walk, lay_out_walk
from dist_specdec.drafters.dspark.config import DSparkSettings
from dist_specdec.drafters.dspark.markov import MARKOV_HEADS, RecurrentMarkovHead
from dist_specdec.drafters.interface import Drafter, DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual


class GemmaBlockLayer(BlockLayer):
    """Gemma 4's layer over blocks, with a norm after each half and a factor on the result."""

    def __init__(self, setup: DrafterSetup, index: int) -> None:
        super().__init__(setup, index)
        shard, eps = setup.shard, setup.draft.checkpoint.shape.eps
        name = f"layers.{index}"
        self._before_mlp = RmsNorm(shard, f"{name}.pre_feedforward_layernorm", eps)
        self._after_mlp = RmsNorm(shard, f"{name}.post_feedforward_layernorm", eps)
        self._scalar = shard.scalar(f"{name}.layer_scalar")

    def __call__(self, x: Residual, rotation: Tensor, batch: Batch) -> Residual:
        attended = self.attend(x.operand(self.input_norm), rotation, batch)
        x = x.plus(attended, self.post_attention_norm)
        fed_forward = self.mlp.unsummed(x.operand(self._before_mlp))
        return x.plus(fed_forward, self._after_mlp, self._scalar)


class DSpark:
    """Drafts a block in one pass, and then chooses its tokens a depth at a time."""

    def __init__(self, setup: DrafterSetup[DSparkSettings], layer: type[BlockLayer]) -> None:
        settings = setup.draft.settings
        assert settings.markov_type
        self._kernels = setup.shard.kernels
        self._backbone = Backbone(setup, layer)
        self._head = MARKOV_HEADS[settings.markov_type](setup.shard, self._backbone.head_rows)
        self._grower = Grower(setup, self._backbone.vocabulary)
        # In training, a recurrent head steps over the anchor's row even if that gives no draft.
        self._steps_over_anchor = isinstance(self._head, RecurrentMarkovHead) and settings.first_row

    def prepare(self, layout: Layout) -> Walk | None:
        block = self._backbone.prepare(layout)
        return lay_out_walk(layout, block) if block else None

    def propose(self, tables: Walk, tree: DraftTree) -> None:
        take_rows = self._kernels.take_rows
        every_row = self._backbone.run(tables.block)
        hidden = take_rows(every_row, tables.block.predicting)
        block_logits = self._backbone.logits(hidden)
        state = None
        if self._steps_over_anchor:
            anchors = take_rows(tree.tokens, tables.levels[0].nodes)
            _, state = self._head.step(anchors, every_row, tables.block.anchors, None)
        for level, rows in zip(tables.levels, tables.rows, strict=True):
            if state is not None:
                state = self._grower.inherit(state, tree, level)
            previous = take_rows(tree.tokens, level.nodes)
            features, state = self._head.step(previous, hidden, rows, state)
            self._grower.grow_from(tree, level, partial(self._biased, block_logits, rows, features))

    def _biased(self, block_logits: Tensor, rows: Tensor, features: Tensor, turn: slice) -> Tensor:
        """The logits after some of a level's nodes."""
        unbiased = self._kernels.take_rows(block_logits, rows[turn])
        return self._kernels.add(unbiased, self._head.bias(features[turn]))


def make_dspark(setup: DrafterSetup[DSparkSettings]) -> Drafter:
    """The drafter for a checkpoint. Without a Markov head, that is DFlash on the same layers."""
    is_gemma = setup.draft.checkpoint.shape.architecture == "gemma4"
    layer = GemmaBlockLayer if is_gemma else BlockLayer
    return DSpark(setup, layer) if setup.draft.settings.markov_type else DFlash(setup, layer)

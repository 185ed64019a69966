"""DFlash. One pass over the newest token and a run of masks gives the logits of every depth."""

from typing import NamedTuple

from dist_specdec.cache.layout import Layout
from dist_specdec.cache.levels import Level, all_levels
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.dflash.backbone import Backbone, BlockTables
from dist_specdec.drafters.dflash.layer import BlockLayer
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.tree import DraftTree


class DFlashTables(NamedTuple):
    """DFlash's tables for one round."""

    block: BlockTables
    levels: Level


class DFlash:
    """Drafts a block at a time. A depth's logits do not depend on the drafts before it."""

    def __init__(self, setup: DrafterSetup, layer: type[BlockLayer] = BlockLayer) -> None:
        self._kernels = setup.shard.kernels
        self._backbone = Backbone(setup, layer)
        self._grower = Grower(setup, self._backbone.vocabulary)

    def prepare(self, layout: Layout) -> DFlashTables | None:
        block = self._backbone.prepare(layout)
        return DFlashTables(block, all_levels(layout)) if block else None

    def propose(self, tables: DFlashTables, tree: DraftTree) -> None:
        backbone = self._backbone
        hidden = self._kernels.take_rows(backbone.run(tables.block), tables.block.predicting)
        self._grower.grow_from(tree, tables.levels, lambda rows: backbone.logits(hidden[rows]))

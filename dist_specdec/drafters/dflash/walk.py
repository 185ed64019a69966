"""The tables for choosing a block's drafts from left to right, as DSpark and DFlash 2 do."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.cache.levels import Level, level_at, rows_at, rows_each
from dist_specdec.drafters.dflash.backbone import BlockTables


class Walk(NamedTuple):
    """One round's block pass, and then a step for each depth of the tree.

    The nodes of one sequence at one depth all start from the same row of its block, and differ in
    their tokens.
    """

    block: BlockTables
    levels: tuple[Level, ...]  # by depth
    rows: tuple[Tensor, ...]  # for each level's nodes, their entries of `block.predicting`


def lay_out_walk(layout: Layout, block: BlockTables) -> Walk:
    """The walk over the blocks of `Layout.drafting`."""
    starts = accumulate((work.chain for work in layout.drafting), initial=0)
    first_row = {work.slot: start for work, start in zip(layout.drafting, starts, strict=False)}
    levels, rows = [], []
    for depth in range(layout.chain):
        levels.append(level_at(layout, depth))
        own_rows = [first_row[work.slot] + depth for work in rows_at(layout, depth)]
        rows.append(layout.table(own_rows, rows_each(layout, depth)))
    return Walk(block, tuple(levels), tuple(rows))

"""The tables by which a drafter fills in a round's tree, a depth at a time or all at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.layout import SKIP, Layout
from dist_specdec.confidence import Prices
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.search import FORK, FORK_WORDS
from dist_specdec.protocol import Work


class ChainLevel(NamedTuple):
    """Nodes after which the drafter samples together, and those that it so fills in: `[rows]`."""

    nodes: Tensor
    children: Tensor


class Toll:
    """The test, on the host, of whether one more of the drafter's passes pays."""

    def __init__(self, prices: Prices, drafts: list[int], newest: list[int]) -> None:
        """`drafts` are the nodes filled in by then, and `newest` those that the pass would read."""
        self._prices = prices
        self._drafts = drafts
        self._newest = newest

    def pays(self, chances: Sequence[float]) -> bool:
        """`chances` is by node."""
        drafts = [chances[node] for node in self._drafts]
        return self._prices.pass_pays(drafts, [chances[node] for node in self._newest])


class SearchLevel(NamedTuple):
    """Nodes whose choices the drafter finds together, and the forks that make children of those."""

    nodes: Tensor  # [rows]
    forks: tuple[Tensor, ...]  # by depth, each `[sequences, FORK_WORDS]`
    # If the tree branches, either room for the row of each node's parent in the level before,
    parent_rows: Tensor | None = None
    # or nodes that are to get others' choices, and those others: `[2, count]`.
    copies: Tensor | None = None
    toll: Toll | None = None  # set if drafting may stop before this level


Level = ChainLevel | SearchLevel


def rows_at(layout: Layout, depth: int) -> list[Work]:
    """The sequence of each row of `level_at(layout, depth)`, but for padding."""
    return [work for work in layout.drafting_at(depth) for _ in layout.nodes_at(work, depth)]


def rows_each(layout: Layout, depth: int) -> int:
    """The most rows that a sequence has in `level_at(layout, depth)`."""
    return layout.width if depth else 1


def level_at(layout: Layout, depth: int) -> Level:
    """A row for each node at `depth` that is to have children. Depth 0 is that of the roots."""
    nodes = [node for work in layout.drafting_at(depth) for node in layout.nodes_at(work, depth)]
    most = rows_each(layout, depth)
    if not layout.searches:
        return _chain_level(layout, nodes, most)
    return SearchLevel(
        nodes=layout.table(nodes, most, layout.last_node),
        forks=(_forks(layout, depth),),
        parent_rows=layout.table([0] * len(nodes), most) if depth and layout.width > 1 else None,
        toll=_toll(layout, depth, nodes),
    )


def all_levels(layout: Layout) -> Level:
    """A row for every depth of each of `Layout.drafting`, whose logits serve all its nodes."""
    depths = [layout.nodes_at(work, d) for work in layout.drafting for d in range(work.chain)]
    firsts = [nodes[0] for nodes in depths]
    if not layout.searches:
        return _chain_level(layout, firsts, layout.chain)
    copies = None
    if layout.width > 1:
        others = [node for nodes in depths for node in nodes[1:]]
        sources = [nodes[0] for nodes in depths for _ in nodes[1:]]
        most = layout.chain * layout.width
        copies = torch.stack([layout.table(nodes, most, SKIP) for nodes in (others, sources)])
    return SearchLevel(
        nodes=layout.table(firsts, layout.chain, layout.last_node),
        forks=tuple(_forks(layout, depth) for depth in range(layout.chain)),
        copies=copies,
    )


def fed_back(layout: Layout, depth: int) -> Batch:
    """The rows that read the drafts at `depth`, from 1, past the drafter's committed rows.

    Their tokens are yet to come, and so are their places and paths if the tree branches.
    """
    runs = [(work.slot, work.draft_end + depth - 1, [0]) for work in rows_at(layout, depth)]
    batch = layout.batch_of_runs(runs, layout.width)
    return batch.branching() if layout.width > 1 else batch


def _chain_level(layout: Layout, nodes: list[int], most: int) -> ChainLevel:
    children = [node + 1 for node in nodes]
    return ChainLevel(layout.table(nodes, most), layout.table(children, most, SKIP))


def _forks(layout: Layout, depth: int) -> Tensor:
    calibration = layout.step.calibrations[depth]
    forks = []
    for work in layout.drafting_at(depth):
        parents = layout.nodes_at(work, depth)
        children = layout.nodes_at(work, depth + 1)
        forks.append((parents.start, len(parents), children.start, len(children), *calibration))
    forks += [(0, 0, 0, 0, *calibration)] * layout.spare(len(forks), 1)
    return torch.from_numpy(np.array(forks, FORK).view(np.int32).reshape(-1, FORK_WORDS))


def _toll(layout: Layout, depth: int, nodes: list[int]) -> Toll | None:
    """None if the level must run: it is the first, or a request has asked for its drafts."""
    prices = layout.step.prices
    if not (prices and depth) or any(work.least for work in layout.drafting_at(depth)):
        return None
    drafts: list[int] = []
    for work in (work for work in layout.drafting if not work.least):
        candidates = layout.nodes[work.slot][1:]
        drafts += candidates[: work.width * min(depth, work.chain)]
        drafts += candidates[work.grown :]  # the given ones
    return Toll(prices, drafts, nodes)

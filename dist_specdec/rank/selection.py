"""Choosing which of a search's candidates the target verifies, within the recorded round."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.search import Quota
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import DraftTree


class SelectionTables(NamedTuple):
    """The arguments of `SearchKernels.select`."""

    quotas: Tensor
    budget: Tensor
    nodes: int


def quotas(layout: Layout) -> list[Quota]:
    """A quota for each sequence that samples."""
    return [
        Quota(layout.nodes[work.slot].start, work.grown, len(work.given), work.least, work.drafts)
        for work in layout.work
        if work.samples
    ]


def selection_tables(layout: Layout) -> SelectionTables:
    """The tables of a step in which every sequence is decoding."""
    step, host = layout.step, torch.device("cpu")
    rows = quotas(layout)
    rows += [Quota(layout.last_node, 0, 0, 0, 0)] * layout.spare(len(rows), 1)
    nodes = step.rows + layout.spare(step.rows, step.rows_each)
    return SelectionTables(upload(rows, host), upload([step.drafts], host), nodes)


def select(kernels: Kernels, tables: SelectionTables, grown: DraftTree) -> DraftTree:
    """The tree of the likeliest candidates."""
    assert grown.candidates
    origins, parents = kernels.search.select(grown, grown.candidates, *tables)
    tokens = kernels.take_rows(grown.tokens, origins)
    settings = kernels.take_rows(grown.settings, origins)
    return DraftTree(tokens, parents, settings, grown.masks, grown.truncates, biased=grown.biased)

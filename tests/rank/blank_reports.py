"""What a round might report, for a device that holds no values."""

import numpy as np

from dist_specdec.kernels.search import Quota
from dist_specdec.kernels.tree import NO_PARENT
from dist_specdec.rank.round import read_report


def read_blank_report(words, tables):
    """`read_report`, where a search's selection is made up: the root's children, dealt evenly."""
    if tables.selection is None:
        return read_report(words, tables)
    quotas = [Quota(*row) for row in tables.selection.quotas.tolist()]
    drafts = int(tables.selection.budget) // sum(quota.most > 0 for quota in quotas)
    parents = []
    for quota in quotas:
        parents += [NO_PARENT, *[len(parents)] * min(drafts, quota.most)]
    parents += [NO_PARENT] * (tables.selection.nodes - len(parents))
    return read_report(np.zeros_like(words), tables)._replace(parents=parents)

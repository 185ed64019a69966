"""The arguments that all of collective.c's kernels start with."""

import numpy as np

from dist_specdec.parallel.group import Group
from dist_specdec.parallel.shared_memory import LINE_WORDS, SLOT_FLOATS, SharedMemory


def segment(group: Group, shared: SharedMemory) -> tuple[np.ndarray | float, ...]:
    """The fields of collective.c's `Segment`."""
    layout = group.rank, group.size, SLOT_FLOATS, LINE_WORDS
    arrays = shared.banks, shared.counters, shared.abort.word, group.seconds
    return *arrays, *layout, float(shared.timeout)

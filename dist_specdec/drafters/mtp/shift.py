"""Moving each sequence's run of rows back, over rows that must be computed again.

Per-depth MTP builds its last rows from drafts, so after a rejection it must build them again. They
lie just before the rows that are new. Each run therefore gives up invalid rows at its end for as
many from the sequence's history, and keeps its size. With rows named by position, and - invalid:

    before    history 5 6 7    run 8 9 - -
    after     history 7 8 9    run 6 7 8 9

The new history ends at the last valid row, ready for the next run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_specdec.kernels.transfer import upload


@dataclass(frozen=True)
class Runs:
    """Each sequence's run of rows for one pass, whose tail may be invalid.

    The counts are the host's, one for each sequence, so that nothing waits for the device.
    """

    fields: Sequence[Tensor]  # each `[rows, ...]`, with the runs end to end
    sizes: np.ndarray
    last: np.ndarray  # the index, in its run, of the last valid row
    first_positions: np.ndarray


@dataclass(frozen=True)
class History:
    """The rows just before each run: oldest first, then zeros."""

    fields: Sequence[Tensor]  # each `[sequences, capacity, ...]`
    counts: np.ndarray


def shift_runs(runs: Runs, history: History) -> tuple[Runs, History]:
    """The runs, moved back but no larger, and the history that ends at their last valid rows."""
    sizes = runs.sizes
    batch, capacity = history.fields[0].shape[:2]
    # A run moves no further than its invalid tail, the start of its sequence and its history allow.
    shifts = np.minimum.reduce([sizes - 1 - runs.last, runs.first_positions, history.counts])
    last = runs.last + shifts
    starts = sizes.cumsum() - sizes
    rows = int(sizes.sum())

    # Both results are gathered from one table: the runs, then all histories, then a row of zeros.
    owner = np.repeat(np.arange(batch), sizes)  # each row's sequence
    old = np.arange(rows) - shifts[owner]  # where the row was, if it is still in its run
    back = starts[owner] - old  # if positive, how far before its run's start it lies
    moved = np.where(back > 0, rows + owner * capacity + history.counts[owner] - back, old)

    # The new history is the last valid rows of each moved run, and then zeros.
    counts = np.minimum(capacity, last + 1)
    places = np.arange(capacity)
    newest = moved[np.minimum((starts + last + 1 - counts)[:, None] + places, rows - 1)]
    kept = np.where(places < counts[:, None], newest, rows + batch * capacity)

    index = upload(np.concatenate([moved, kept.flatten()]), runs.fields[0].device)
    drawn = [
        torch.cat([now, before.flatten(0, 1), torch.zeros_like(now[:1])])[index]
        for now, before in zip(runs.fields, history.fields, strict=True)
    ]
    return (
        Runs([field[:rows] for field in drawn], sizes, last, runs.first_positions - shifts),
        History([field[rows:].unflatten(0, (batch, capacity)) for field in drawn], counts),
    )

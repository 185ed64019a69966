"""Sliding windows of rows back over their rejected tails, a batch at a time.

A drafter that built its last rows from drafts must build them again, and they lie before the rows
that are new. So each window gives up rows at its end for as many from the sequence's history.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_specdec.kernels.transfer import upload


@dataclass(frozen=True)
class Windows:
    """Each sequence's run of rows for one pass, whose tail may be invalid.

    The counts are the host's, one for each sequence, so that nothing waits for the device.
    """

    fields: Sequence[Tensor]  # each `[rows, ...]`, with the windows end to end
    sizes: np.ndarray
    last: np.ndarray  # the index, in its window, of the last valid row
    first_positions: np.ndarray


@dataclass(frozen=True)
class History:
    """The rows just before each window: oldest first, then zeros."""

    fields: Sequence[Tensor]  # each `[sequences, capacity, ...]`
    counts: np.ndarray


def shift_windows(windows: Windows, history: History) -> tuple[Windows, History]:
    """The windows, moved back but no larger, and the history that ends at their last valid rows."""
    sizes, (batch, capacity) = windows.sizes, history.fields[0].shape[:2]
    shifts = np.minimum.reduce([sizes - 1 - windows.last, windows.first_positions, history.counts])
    last, starts, rows = windows.last + shifts, sizes.cumsum() - sizes, int(sizes.sum())

    # Rows are drawn from the windows, then all histories, then one row of zeros.
    owner = np.repeat(np.arange(batch), sizes)
    old = np.arange(rows) - shifts[owner]
    back = starts[owner] - old
    moved = np.where(back > 0, rows + owner * capacity + history.counts[owner] - back, old)
    counts, places = np.minimum(capacity, last + 1), np.arange(capacity)
    newest = moved[np.minimum((starts + last + 1 - counts)[:, None] + places, rows - 1)]
    kept = np.where(places < counts[:, None], newest, rows + batch * capacity)

    index = upload(np.concatenate([moved, kept.flatten()]), windows.fields[0].device)
    drawn = [
        torch.cat([now, before.flatten(0, 1), torch.zeros_like(now[:1])])[index]
        for now, before in zip(windows.fields, history.fields, strict=True)
    ]
    return (
        Windows([each[:rows] for each in drawn], sizes, last, windows.first_positions - shifts),
        History([each[rows:].unflatten(0, (batch, capacity)) for each in drawn], counts),
    )

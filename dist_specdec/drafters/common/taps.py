"""The target's hidden states (taps), kept until a drafter that may lag has read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.protocol import Work


class TapBuffer:
    """Each sequence's taps, from the first row that the drafter has not read.

    Rows of rejected drafts may trail; the driver's lengths never reach them.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[list[Tensor], int]] = {}  # pieces, and their rows in all

    def put(self, work: Sequence[Work], features: Tensor) -> None:
        """Keep the rows of drafting sequences. `features` has every row of the pass just run."""
        alone = len(work) == 1
        parts = [features] if alone else features.split([item.rows for item in work])
        for item, fresh in zip(work, parts, strict=True):
            if item.drafting:
                lag = item.start - item.draft_end  # committed rows that it has yet to read
                pieces, rows = self._waiting[item.slot] if lag else ([], 0)
                if rows > lag:  # drop the taps of the last round's rejected drafts
                    pieces[-1] = pieces[-1][: lag - rows]
                pieces.append(fresh if alone else fresh.clone())  # a view would pin the whole pass
                self._waiting[item.slot] = pieces, lag + item.rows

    def take(self, work: Sequence[Work]) -> Tensor:
        """The rows `[draft_start, draft_end)` of each sequence, end to end."""
        parts = []
        for item in work:
            pieces, rows = self._waiting[item.slot]
            count = item.draft_end - item.draft_start
            waiting = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            parts.append(waiting[:count])
            self._waiting[item.slot] = [waiting[count:]], rows - count
        return torch.cat(parts)

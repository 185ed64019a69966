"""The target's features, waiting for a drafter that may lag."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.protocol import Work


class TapBuffer:
    """By slot, the rows from the first that the drafter has not read.

    Rows of rejected drafts may trail; the driver's lengths never reach them.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[list[Tensor], int]] = {}  # pieces, and their rows in all

    def put(self, work: Sequence[Work], features: Tensor) -> None:
        """`features` has every row of the pass just run."""
        alone = len(work) == 1
        parts = [features] if alone else features.split([each.rows for each in work])
        for each, own in zip(work, parts, strict=True):
            if each.drafting:
                lag = each.start - each.draft_end
                pieces, rows = self._waiting[each.slot] if lag else ([], 0)
                if rows > lag:
                    pieces[-1] = pieces[-1][: lag - rows]
                pieces.append(own if alone else own.clone())  # a view would pin the whole pass
                self._waiting[each.slot] = pieces, lag + each.rows

    def take(self, work: Sequence[Work]) -> Tensor:
        """The rows `[draft_start, draft_end)` of each, end to end."""
        parts = []
        for each in work:
            (pieces, rows), count = self._waiting[each.slot], each.draft_end - each.draft_start
            waiting = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            parts.append(waiting[:count])
            self._waiting[each.slot] = [waiting[count:]], rows - count
        return torch.cat(parts)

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
        self._waiting: dict[int, Tensor] = {}

    def put(self, work: Sequence[Work], features: Tensor) -> None:
        """`features` has every row of the pass just run."""
        for each, own in zip(work, features.split([each.rows for each in work]), strict=True):
            if each.drafting:
                lag = each.start - each.draft_end
                earlier = [self._waiting[each.slot][:lag]] if lag else []
                self._waiting[each.slot] = torch.cat([*earlier, own])

    def take(self, work: Sequence[Work]) -> Tensor:
        """The rows `[draft_start, draft_end)` of each, end to end."""
        parts = []
        for each in work:
            waiting, count = self._waiting[each.slot], each.draft_end - each.draft_start
            parts.append(waiting[:count])
            self._waiting[each.slot] = waiting[count:]
        return torch.cat(parts)

"""What a rank knows about a sequence."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import Sampling


class SequenceState:
    def __init__(self, prompt_len: int, sampling: Sampling, source: Sequence[int] = ()) -> None:
        self.prompt_len, self.sampling, self.source = prompt_len, sampling, source
        self.tokens: list[int] = []  # committed ones only, so nothing here is ever rolled back
        self.masks: Sequence[bytes] = ()  # for this step
        # Under a script, by depth: the last sampler's log-probability of the dictated token, and 1
        # if that was its own choice too.
        self.scores: dict[int, Tensor] = {}
        self._tally: Tensor | None = None
        self._tallied = prompt_len

    def tally(self, drafts: Tensor | None, vocab: int, device: torch.device) -> Tensor:
        """`[2, vocab]`: each token's count in the prompt, and in the output plus `drafts`."""

        def count(into: Tensor, ids: Tensor) -> None:
            into.index_add_(0, ids, into.new_ones(len(ids)))

        if self._tally is None:
            self._tally = torch.zeros(2, vocab, dtype=torch.float32, device=device)
            count(self._tally[0], upload(self.tokens[: self.prompt_len], device))
        if self._tallied < len(self.tokens):
            count(self._tally[1], upload(self.tokens[self._tallied :], device))
            self._tallied = len(self.tokens)
        if drafts is None:
            return self._tally
        tally = self._tally.clone()
        count(tally[1], drafts)
        return tally


def pack_rows(runs: Iterable[tuple[int, int, list[int]]], device: torch.device) -> Tensor:
    """A `Batch`'s data from each sequence's slot, first position and tokens."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    for slot, start, own in runs:
        tokens += own
        positions += range(start, start + len(own))
        slots += [slot] * len(own)
    return upload([tokens, positions, slots], device)


def take_rows(x: Tensor, rows: list[int]) -> Tensor:
    """`x[rows]`, without a copy where they are adjacent."""
    adjacent = rows == list(range(rows[0], rows[0] + len(rows)))
    return x[rows[0] : rows[-1] + 1] if adjacent else x[upload(rows, x.device)]

"""The rows of one forward pass."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dist_specdec.kernels.transfer import upload


class BatchRow(NamedTuple):
    """One row of a `Batch`, on the host. `Batch` explains the fields."""

    token: int
    position: int
    slot: int
    horizon: int | None = None
    anchor: int | None = None


_TOKENS, _POSITIONS, _SLOTS, _HORIZONS, _ANCHORS = range(len(BatchRow._fields))


class Batch:
    """The tokens of a pass, a row each, with all sequences packed end to end and no padding.

    A sequence's rows are adjacent and in order. Each field is int32 `[rows]`. They lie in one
    tensor, `data`, so that a batch is uploaded, or handed to a recorded pass, in one copy.
    """

    def __init__(self, data: Tensor) -> None:
        self.data = data

    @classmethod
    def of_rows(cls, rows: Sequence[BatchRow], device: torch.device) -> Self:
        """From rows that all set the fields that the first does."""
        fields = [field for field in zip(*rows, strict=True) if field[0] is not None]
        return cls(upload(fields, device))

    @classmethod
    def of_runs(cls, runs: Iterable[tuple[int, int, list[int]]], device: torch.device) -> Self:
        """From each sequence's slot, first position and tokens."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for slot, start, run in runs:
            tokens += run
            positions += range(start, start + len(run))
            slots += [slot] * len(run)
        return cls(upload([tokens, positions, slots], device))

    def __len__(self) -> int:
        return self.data.shape[1]

    @cached_property
    def tokens(self) -> Tensor:
        """Each row's token id."""
        return self.data[_TOKENS]

    @cached_property
    def positions(self) -> Tensor:
        """Each row's place in its sequence: its RoPE angle, and where its KV is written."""
        return self.data[_POSITIONS]

    @cached_property
    def slots(self) -> Tensor:
        """Each row's sequence, as a row of the block tables."""
        return self.data[_SLOTS]

    @cached_property
    def horizons(self) -> Tensor:
        """The last position that each row attends to: its own, unless the batch says otherwise.

        Horizons never fall within a sequence. A sliding window counts back from the position.
        """
        return self.data[_HORIZONS if len(self.data) > _HORIZONS else _POSITIONS]

    @cached_property
    def anchors(self) -> Tensor:
        """The first position of each row's block, for a drafter that drafts in blocks."""
        return self.data[_ANCHORS]

    @cached_property
    def runs(self) -> list[tuple[int, range]]:
        """Each sequence's slot and positions, read back to the host."""
        positions = self.positions.tolist()
        runs = []
        row = 0
        for slot, members in groupby(self.slots.tolist()):
            count = len(list(members))
            runs.append((slot, range(positions[row], positions[row] + count)))
            row += count
        return runs

    def causal(self) -> "Batch":
        """The same rows, each attending as far as its own position."""
        return Batch(self.data[:_HORIZONS])

    def with_horizons(self, horizons: Tensor) -> "Batch":
        """The same rows, each attending as far as its entry of `horizons`."""
        return Batch(torch.cat([self.data[:_HORIZONS], horizons[None]]))

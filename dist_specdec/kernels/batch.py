"""The rows of one forward pass."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.transfer import upload


class BatchRow(NamedTuple):
    """One row of a `Batch`, on the host. `Batch` explains the fields."""

    token: int
    position: int
    slot: int
    horizon: int | None = None
    anchor: int | None = None


_TOKENS, _POSITIONS, _SLOTS, _HORIZONS, _ANCHORS = range(len(BatchRow._fields))
_PLACES = _ANCHORS + 1  # a branching batch has this field too, and then `MAX_CHAIN` for its paths
_PATHS = _PLACES + 1
BRANCHING_FIELDS = _PATHS + MAX_CHAIN
SLOT_FIELD = _SLOTS  # for kernels that take a batch's `data` whole


def branching_row(token: int, slot: int, anchor: int, path: Sequence[int]) -> list[int]:
    """The fields of one row of a branching `Batch`. With no `path`, it is an ordinary row."""
    position = anchor + len(path)
    place = path[-1] if path else anchor
    return [token, position, slot, position, anchor, place, *path, *[0] * (MAX_CHAIN - len(path))]


class Batch:
    """The tokens of a pass, a row each, with all sequences packed end to end and no padding.

    A sequence's rows are adjacent and in order. Each field is int32 `[rows]`. They lie in one
    tensor, `data`, so that a batch is uploaded, or handed to a recorded pass, in one copy.

    In a *branching* batch a sequence's rows may form a tree. Siblings then share a position, so
    each is stored at a place of its own, and finds the keys of its ancestors through its path:

        a root at position 9, with children a and b, and c under b

        row      position   place   anchor   path
        root         9         9       9
        a           10        10       9     10
        b           10        11       9     11
        c           11        12       9     11, 12

    Attention sums a key where its position puts it, wherever it is stored. So a row has the very
    bits that it would have at the end of a chain of its ancestors.
    """

    def __init__(self, data: Tensor, capacity: int | None = None) -> None:
        self.data = data
        # No attention group has more of the rows than this: see `rank/capacity.py`.
        self.capacity = data.shape[1] if capacity is None else capacity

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
        """Each row's position in its sequence: its RoPE angle, and where its window ends."""
        return self.data[_POSITIONS]

    @cached_property
    def slots(self) -> Tensor:
        """Each row's sequence, as a row of the block tables."""
        return self.data[_SLOTS]

    @cached_property
    def horizons(self) -> Tensor:
        """The last position that each row attends to: its own, unless the batch says otherwise.

        Horizons fall within a sequence only if the batch branches, where they are the positions. A
        sliding window counts back from the position.
        """
        return self.data[_HORIZONS if len(self.data) > _HORIZONS else _POSITIONS]

    @cached_property
    def anchors(self) -> Tensor:
        """The first position of each row's block or tree. Only such batches have this field."""
        return self.data[_ANCHORS]

    @property
    def branches(self) -> bool:
        """Whether rows may form trees. Only then does the batch have `paths`."""
        return len(self.data) == BRANCHING_FIELDS

    @cached_property
    def places(self) -> Tensor:
        """Where in its sequence's cache each row's KV is written: by default, at its position."""
        return self.data[_PLACES if self.branches else _POSITIONS]

    @cached_property
    def paths(self) -> Tensor:
        """`[MAX_CHAIN, rows]`: entry j is the place of the row's key at position anchor + 1 + j.

        Keys up to the anchor are stored at their positions. Places ascend along a path, and lie
        within `MAX_CHAIN` x `CHOICES` of the anchor. A sequence's rows that have paths share one
        anchor.
        """
        return self.data[_PATHS:]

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

    def branching(self) -> "Batch":
        """The same rows with room for paths, which `SearchKernels.place_nodes` can fill in."""
        data = self.data.new_zeros(BRANCHING_FIELDS, len(self))
        data[:_HORIZONS] = self.data[:_HORIZONS]
        data[_HORIZONS:_PATHS] = self.positions
        return Batch(data)

    def causal(self) -> "Batch":
        """The same rows, each attending as far as its own position."""
        return Batch(self.data[:_HORIZONS])

    def with_horizons(self, horizons: Tensor) -> "Batch":
        """The same rows, each attending as far as its entry of `horizons`."""
        return Batch(torch.cat([self.data[:_HORIZONS], horizons[None]]))

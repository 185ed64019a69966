"""The kernels of data-parallel attention: picking one group's rows out of a batch, and back.

With rows of slots 0 0 1 2 2, of which slot 1 is another group's, and a capacity of five:

    rows      0  1  3  4 -1     for each row of the group's batch, its row in the whole one
    places    0  1 -1  2  3     the reverse
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from dist_specdec.kernels.batch import Batch


class OwnRows(NamedTuple):
    """Some rows of a batch, in their order, and then padding. -1 stands for no row."""

    batch: Batch
    rows: Tensor  # int32 [capacity]
    places: Tensor  # int32 [rows of the whole batch]


class PartitionKernels(ABC):
    """The part of a backend that moves rows for `layers/attention_group.py`. Nothing is rounded."""

    @abstractmethod
    def own_rows(self, batch: Batch, wanted: Tensor, spare_slot: int) -> OwnRows:
        """The rows whose slots are `wanted`, of which there are at most `batch.capacity`.

        `wanted` is int32 `[slots]`, of 0 and 1. A padding row is zeros but for its `spare_slot`.
        """

    @abstractmethod
    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[:, rows]` of contiguous `[parts, any rows, width]`, an activation or an operand.

        A row of -1 gives -0.0, the one value that changes no sum, not even the sign of a zero.
        """

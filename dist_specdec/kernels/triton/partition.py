"""`PartitionKernels` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.batch import SLOT_FIELD, Batch
from dist_specdec.kernels.partition import OwnRows, PartitionKernels
from dist_specdec.kernels.triton.launching import Launch, blocks

_ROWS_AT_ONCE = 512  # of a batch, that one step of the scan takes
_COLUMNS_AT_ONCE = 1024  # of a row, that one program copies


class TritonPartition(PartitionKernels):
    """The kernels of data-parallel attention on a GPU: one launch each."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def own_rows(self, batch: Batch, wanted: Tensor, spare_slot: int) -> OwnRows:
        fields, count = batch.data.shape
        data = batch.data.new_empty(fields, batch.capacity)
        rows = batch.data.new_empty(batch.capacity)
        places = batch.data.new_empty(count)
        self._launch(
            _own_rows,
            (fields,),
            *(data, rows, places, batch.data, wanted),
            *(count, batch.capacity, batch.data.stride(0), spare_slot),
            SLOT_FIELD=SLOT_FIELD,
            N=_ROWS_AT_ONCE,
        )
        return OwnRows(Batch(data), rows, places)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        parts, count, width = x.shape
        y = x.new_empty(parts, len(rows), width)
        words = torch.int32 if x.element_size() == 4 else torch.int16
        self._launch(
            _gather,
            (len(rows), blocks(width, _COLUMNS_AT_ONCE), parts),
            *(y.view(words), x.view(words), rows, count, width),
            NEGATIVE_ZERO=torch.iinfo(words).min,  # the sign bit alone
            N=_COLUMNS_AT_ONCE,
        )
        return y


@triton.jit(do_not_specialize=["data", "count", "capacity", "stride", "spare_slot"])
def _own_rows(
    own: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    data: tl.tensor,
    wanted: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    stride: tl.tensor,
    spare_slot: tl.tensor,
    SLOT_FIELD: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One field of the group's batch. All programs scan the slots; the first writes the lists."""
    field = tl.program_id(0)
    own += field * capacity
    kept = tl.zeros((), tl.int32)
    for first in range(0, count, N):
        row = first + tl.arange(0, N)
        slot = tl.load(data + SLOT_FIELD * stride + row, row < count, 0)
        is_wanted = tl.load(wanted + slot, row < count, 0)
        place = kept + tl.cumsum(is_wanted, 0) - 1
        keeps = (is_wanted != 0) & (place < capacity)
        tl.store(own + place, tl.load(data + field * stride + row, keeps), keeps)
        tl.store(rows + place, row, keeps & (field == 0))
        tl.store(places + row, tl.where(keeps, place, -1), (row < count) & (field == 0))
        kept += tl.sum(is_wanted, 0)
    for first in range(0, capacity, N):
        place = first + tl.arange(0, N)
        is_padding = (place >= kept) & (place < capacity)
        tl.store(own + place, tl.where(field == SLOT_FIELD, spare_slot, 0), is_padding)
        tl.store(rows + place, -1, is_padding & (field == 0))


@triton.jit(do_not_specialize=["count"])
def _gather(
    y: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    NEGATIVE_ZERO: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """N columns of one row of one part, as integers. `x` has `count` rows in each part."""
    part = tl.program_id(2).to(tl.int64)
    row = tl.load(rows + tl.program_id(0))
    column = tl.program_id(1) * N + tl.arange(0, N)
    inside = column < width
    words = tl.load(x + (part * count + row) * width + column, inside & (row >= 0), NEGATIVE_ZERO)
    tl.store(y + (part * tl.num_programs(0) + tl.program_id(0)) * width + column, words, inside)

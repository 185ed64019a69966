"""`PartitionKernels` over partition.c. Arguments come in the order of its structs."""

import torch
from torch import Tensor

from dist_specdec.kernels.batch import SLOT_FIELD, Batch
from dist_specdec.kernels.native.calls import THREADED_FLOATS, Caller
from dist_specdec.kernels.partition import OwnRows, PartitionKernels


class NativePartition(PartitionKernels):
    """The kernels of data-parallel attention in C."""

    def __init__(self, call: Caller) -> None:
        self._call = call

    def own_rows(self, batch: Batch, wanted: Tensor, spare_slot: int) -> OwnRows:
        fields, count = batch.data.shape
        data = torch.empty(fields, batch.capacity, dtype=torch.int32)
        rows = torch.empty(batch.capacity, dtype=torch.int32)
        places = torch.empty(count, dtype=torch.int32)
        tensors = data, rows, places, batch.data, batch.slots, wanted
        sizes = fields, count, batch.capacity, SLOT_FIELD, spare_slot
        self._call("own_rows", *tensors, *sizes, parts=1)
        return OwnRows(Batch(data), rows, places)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        parts, count, width = x.shape
        y = self._call.empty(parts * len(rows), width)
        threads = 1 if y.numel() < THREADED_FLOATS else self._call.threads
        self._call("gather_rows", y, x, rows, parts, count, len(rows), width, parts=threads)
        return y.view(parts, len(rows), width)

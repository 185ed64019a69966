"""`PartitionKernels` in plain torch operations."""

import torch
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.partition import OwnRows, PartitionKernels


class TorchPartition(PartitionKernels):
    """The reference for the other backends."""

    def own_rows(self, batch: Batch, wanted: Tensor, spare_slot: int) -> OwnRows:
        kept = wanted[batch.slots].nonzero()[:, 0]
        own = Batch(batch.data.new_zeros(len(batch.data), batch.capacity))
        own.slots.fill_(spare_slot)
        own.data[:, : len(kept)] = batch.data[:, kept]
        rows = batch.data.new_full([batch.capacity], -1)
        rows[: len(kept)] = kept
        places = batch.data.new_full([len(batch)], -1)
        places[kept] = torch.arange(len(kept), dtype=torch.int32, device=kept.device)
        return OwnRows(own, rows, places)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[:, rows].masked_fill((rows < 0)[:, None], -0.0)

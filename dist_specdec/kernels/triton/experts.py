"""`ExpertKernels` over the Triton kernels of routing.py, dispatching.py and stacks.py."""

import torch
from torch import Tensor

from dist_specdec.config.summation import PartialSums, in_rank_order
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import ExpertKernels, RouterWeights, Routing
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import dispatching, peer_reduce
from dist_specdec.kernels.triton.launching import Launch
from dist_specdec.kernels.triton.routing import route
from dist_specdec.kernels.triton.stacks import TritonStack
from dist_specdec.parallel.group import Group


class TritonExperts(ExpertKernels):
    """Mixtures of experts on a GPU. The routing never leaves the device."""

    def __init__(self, kernels: Kernels, launch: Launch) -> None:
        self._kernels = kernels
        self._launch = launch

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        return route(self._launch, x, router)

    def dispatch(
        self,
        routing: Routing,
        batch: Batch,
        shares: Tensor,
        slots: int,
        loads: Tensor,
        padding_slot: int,
    ) -> dispatching.Blocks:
        return dispatching.dispatch(
            self._launch, routing, batch, shares, slots, loads, padding_slot, self._kernels.dtype
        )

    def stack(
        self, slots: int, like: Tensor | Quantized, quantize: bool, leaves: PartialSums | None
    ) -> TritonStack:
        return TritonStack(self._kernels, self._launch, slots, like, quantize, leaves)

    def zero_sums(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=torch.float64, device=self._kernels.device)

    def total(self, sums: Tensor, group: Group) -> Tensor:
        """The order is free, so NCCL's own all-reduce serves wherever peer memory does not."""
        reduction = in_rank_order(group.size)
        if peer_reduce.takes(group, 2 * sums.numel()):
            return peer_reduce.all_reduce(self._launch, sums[None], (0,), group, reduction)
        return group.all_reduce(sums[None], reduction, exact=False).float()

"""`ExpertKernels` over routing.c and experts.c. Arguments come in the order of their structs."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from dist_specdec.config.summation import PartialSums, in_rank_order
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import ExpertKernels, RouterWeights, Routing, Stack
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.native.collective import segment
from dist_specdec.kernels.native.packing import Packed, Packer
from dist_specdec.kernels.native.quantized import PackedCodes
from dist_specdec.kernels.native.stack import NativePairs, NativeStack
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group

# Lays a matrix out for the arguments of `Kernels.pack`, which are `quantize` and `sums`.
PackMatrix: TypeAlias = Callable[..., Packed | PackedCodes]


class NativeExperts(ExpertKernels):
    """Routing and grouped products in C. Python sees no choice of experts, so all is recordable."""

    def __init__(self, kernels: Kernels, call: Caller, packer: Packer, pack: PackMatrix) -> None:
        self._kernels = kernels
        self._call = call
        self._packer = packer
        self._pack = pack
        self._most_run_pairs = call.constant("most_run_pairs")

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        call, shape, rows = self._call, router.shape, len(x)
        logits = call.empty(rows, shape.count)
        parts = call.product_parts(router.matrix.nbytes, rows)
        call("score_experts", logits, x, router.matrix, *x.shape, shape.count, parts=parts)
        routing = Routing(self._integers(rows, shape.chosen), call.empty(rows, shape.chosen))
        tensors = *routing, logits, router.bias, router.scales
        choice = shape.chosen, shape.scoring == "softmax", shape.groups, shape.chosen_groups
        weighting = shape.renormalise, float(shape.scale)
        parts = call.light_parts(logits)
        call("choose_experts", *tensors, *logits.shape, *choice, *weighting, parts=parts)
        return routing

    def dispatch(
        self,
        routing: Routing,
        batch: Batch,
        shares: Tensor,
        slots: int,
        loads: Tensor,
        padding_slot: int,
    ) -> NativePairs:
        count = routing.experts.numel()
        most_runs = min(count, slots) + count // self._most_run_pairs
        integers = self._integers
        pairs = NativePairs(integers(count, 2), integers(most_runs, 3), integers(1, 1))
        tensors = *pairs, *routing, batch.positions, batch.slots, shares, loads
        numbers = *routing.experts.shape, slots, padding_slot
        self._call("dispatch_pairs", *tensors, *numbers, parts=1)
        return pairs

    def stack(
        self, slots: int, like: Tensor | Quantized, quantize: bool, leaves: PartialSums | None
    ) -> Stack:
        pack = partial(self._pack, quantize=quantize, sums=leaves)
        return NativeStack(self._kernels, self._call, self._packer, pack, slots, like, leaves)

    def zero_sums(self, rows: int, width: int) -> Tensor:
        sums = self._call.empty(rows, 2 * width).view(torch.float64)
        self._call("clear_sums", sums, None, rows, width, parts=self._call.light_parts(sums))
        return sums

    def total(self, sums: Tensor, group: Group) -> Tensor:
        """Across hosts this goes through Python, so `Kernels.recorder` declines such a group."""
        y = self._call.empty(*sums.shape)
        if shared := group.shared:
            self._call("all_reduce_doubles", *segment(group, shared), y, sums, y.numel(), parts=1)
            return y
        sums = group.all_reduce(sums[None], in_rank_order(group.size), exact=True)
        self._call("round_sums", sums, y, *y.shape, parts=self._call.light_parts(y))
        return y

    def _integers(self, rows: int, width: int) -> Tensor:
        return self._call.empty(rows, width).view(torch.int32)

"""`ExpertKernels` in plain torch operations: the reference for the native and Triton ones.

It reads the routing on the host, and runs one expert after another.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.summation import PartialSums, in_rank_order
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import (
    STEP,
    TICKET_STRIDE,
    TICKETS,
    ExpertKernels,
    RouterWeights,
    Routing,
    Stack,
)
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.transfer import download
from dist_specdec.parallel.group import Group

_WORD = 4  # bytes


class _Pairs(NamedTuple):
    """A rank's pairs, sorted by slot."""

    rows: Tensor  # [pairs]
    weights: Tensor  # [pairs, 1]
    by_slot: dict[int, slice]  # for the slots that have any
    room: int  # rows x chosen


class TorchStack(Stack):
    """A list of matrices, which `kernels` pack and multiply one at a time."""

    def __init__(
        self, kernels: Kernels, like: Tensor | Quantized, quantize: bool, leaves: PartialSums | None
    ) -> None:
        self._kernels = kernels
        self._outputs = len(like)
        self._forms = [(part.shape, part.dtype) for part in _parts(like)]
        self._group = like.group if isinstance(like, Quantized) else None
        self._quantize = quantize
        self._leaves = leaves
        self._packed: dict[int, Any] = {}

    def put(self, slot: int, weight: Tensor | Quantized) -> None:
        self._packed[slot] = self._kernels.pack(weight, self._quantize, self._leaves)

    def export(self, slot: int) -> Tensor:
        """The bytes of the matrix as it was put, each of its parts padded to whole words."""
        parts = (part.flatten().view(torch.uint8) for part in _parts(self._packed[slot]))
        return torch.cat([F.pad(part, (0, -len(part) % _WORD)) for part in parts]).view(torch.int32)

    def adopt(self, slot: int, words: Tensor) -> None:
        sizes = [shape.numel() * dtype.itemsize for shape, dtype in self._forms]
        padded = words.clone().split([-(-size // _WORD) for size in sizes])
        parts = [
            part.view(torch.uint8)[:size].view(dtype).view(shape)
            for part, size, (shape, dtype) in zip(padded, sizes, self._forms, strict=True)
        ]
        counted = self._kernels.weight_bytes
        if self._group is None:
            self.put(slot, parts[0])
        else:
            codes, scales, *zeros = parts
            self.put(slot, Quantized(codes, scales, zeros[0] if zeros else None, self._group))
        self._kernels.weight_bytes = counted  # a copy adds nothing to what a row reads

    def multiply(self, x: Tensor, pairs: _Pairs) -> Tensor:
        y = x.new_zeros(pairs.room, self._outputs)
        for slot, own in pairs.by_slot.items():
            y[own] = self._kernels.linear(x[pairs.rows[own]], self._packed[slot])
        return y

    def accumulate(self, sums: Tensor, features: Tensor, pairs: _Pairs) -> None:
        for slot, own in pairs.by_slot.items():
            by_leaf = self._kernels.partial_sums(features[own], self._packed[slot])
            terms = ((by_leaf * pairs.weights[own]).double() / STEP).round() * STEP
            sums.index_add_(0, pairs.rows[own], terms.sum(0))


class TorchExperts(ExpertKernels):
    """Routing runs in fp64 wherever it rounds more than once, so it is the same in any batch."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        shape = router.shape
        logits = x.double() @ router.matrix.double().T
        scores = (logits.sigmoid() if shape.scoring == "sigmoid" else logits.softmax(-1)).float()
        merits = scores if router.bias is None else scores + router.bias
        if shape.chosen_groups < shape.groups:
            grouped = merits.unflatten(1, (shape.groups, -1))
            dropped = _descending(grouped.topk(2).values.sum(-1))[:, shape.chosen_groups :, None]
            merits = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf)
        chosen = _descending(merits.flatten(1))[:, : shape.chosen]
        weights = scores.gather(1, chosen).double()
        if shape.renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * shape.scale
        if router.scales is not None:
            weights = weights * router.scales[chosen]
        return Routing(chosen.int(), weights.float())

    def dispatch(
        self,
        routing: Routing,
        batch: Batch,
        shares: Tensor,
        slots: int,
        loads: Tensor,
        padding_slot: int,
    ) -> _Pairs:
        tickets = (batch.positions * TICKET_STRIDE % TICKETS)[:, None]
        slot, start, stop = shares[routing.experts].unbind(-1)
        is_own = (start <= tickets) & (tickets < stop) & (batch.slots != padding_slot)[:, None]
        loads.index_add_(0, routing.experts.flatten(), is_own.flatten().int())
        keys = slot.where(is_own, slots).flatten()  # other ranks' pairs come last
        order = keys.argsort(stable=True)
        by_slot = {}
        end = 0
        for index, count in enumerate(download(keys.bincount())[:slots].tolist()):
            if count:
                by_slot[index] = slice(end, end + count)
                end += count
        rows = order // routing.experts.shape[1]
        return _Pairs(rows, routing.weights.flatten()[order, None], by_slot, len(order))

    def stack(
        self, slots: int, like: Tensor | Quantized, quantize: bool, leaves: PartialSums | None
    ) -> Stack:
        return TorchStack(self._kernels, like, quantize, leaves)

    def zero_sums(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=torch.float64, device=self._kernels.device)

    def total(self, sums: Tensor, group: Group) -> Tensor:
        return self._kernels.all_reduce(sums[None], group, in_rank_order(group.size)).float()


def _parts(matrix: Tensor | Quantized) -> list[Tensor]:
    """The tensors that make up a matrix, in the plain layout even if oneDNN has packed it."""
    if isinstance(matrix, Tensor):
        return [matrix.to_dense()]
    return [part for part in (matrix.codes, matrix.scales, matrix.zeros) if part is not None]


def _descending(values: Tensor) -> Tensor:
    """Each row's columns, best first. Unlike `topk`, this settles ties one way: lowest first."""
    return values.argsort(dim=-1, descending=True, stable=True)

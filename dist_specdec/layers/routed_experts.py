"""The routed experts of one layer: which of them a rank holds, and the sum of their results."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.config.shapes import Activation, ExpertsShape
from dist_specdec.config.summation import separate_leaves
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import TICKETS, Routing, Stack
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.torch_experts import TorchExperts
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.linear import fuse
from dist_specdec.layers.shard import Shard


class Bank(NamedTuple):
    """A rank's slices of experts that are stored alike. Most layers have one bank."""

    experts: list[int]  # by slot
    inward: list[Stack]  # gate and up side by side, in one stack if they are stored alike
    down: Stack


class RoutedExperts:
    """The weighted sum of each row's experts: `[rows, width]` to the same, on every rank.

    A rank computes the pairs of rows and experts that it holds, or its slices of those. The sum has
    the same bits however the experts are placed: see `kernels/experts.py`.
    """

    def __init__(
        self, shard: Shard, module: str, shape: ExpertsShape, activation: Activation
    ) -> None:
        """`module` has the experts under their numbers."""
        if not shape.gated or isinstance(shard.kernels.experts, TorchExperts):
            shard.forbid_replay()
        self._kernels = shard.kernels
        self._group = shard.group
        self._activation = activation if shape.gated else None
        names = ("gate_proj", "up_proj", "down_proj") if shape.gated else ("up_proj", "down_proj")
        modules = [[f"{module}.{expert}.{name}" for name in names] for expert in range(shape.count)]
        alike: defaultdict[Hashable, dict[int, list[str]]] = defaultdict(dict)
        for expert, matrices in enumerate(modules):
            if shard.holds(matrices[0]):
                alike[tuple(_storage(shard, each) for each in matrices)][expert] = matrices
        self._banks = [_resident_bank(shard, experts) for experts in alike.values()]
        device = shard.kernels.device
        self._shares = [_whole_shares(bank, shape.count, device) for bank in self._banks]
        self.loads = torch.zeros(shape.count, dtype=torch.int32, device=device)  # pairs computed

    def __call__(self, x: Tensor, routing: Routing, batch: Batch) -> Tensor:
        kernels = self._kernels
        sums = kernels.experts.zero_sums(*x.shape)
        for bank, shares in zip(self._banks, self._shares, strict=True):
            slots = len(bank.experts)
            pairs = kernels.experts.dispatch(routing, batch.positions, shares, slots, self.loads)
            parts = [stack.multiply(x, pairs) for stack in bank.inward]
            projected = parts[0] if len(parts) == 1 else kernels.concat(parts)
            bank.down.accumulate(sums, self._activate(projected), pairs)
        return kernels.experts.total(sums, self._group)

    def _activate(self, projected: Tensor) -> Tensor:
        if self._activation is None:
            return projected.relu().square()
        return self._kernels.gated(projected, self._activation)


def _whole_shares(bank: Bank, count: int, device: torch.device) -> Tensor:
    """The table for `ExpertKernels.dispatch` by which a rank serves all rows of its experts."""
    slots = {expert: slot for slot, expert in enumerate(bank.experts)}
    return upload(
        [(slots[e], 0, TICKETS) if e in slots else (0, 0, 0) for e in range(count)], device
    )


def _resident_bank(shard: Shard, experts: dict[int, list[str]]) -> Bank:
    """The bank of these experts, each given by its matrices. It is read unless the rank has it."""
    modules = [module for matrices in experts.values() for module in matrices]
    return shard.once(modules, ("bank", shard.quantize), lambda: _read_bank(shard, experts))


def _read_bank(shard: Shard, experts: dict[int, list[str]]) -> Bank:
    stacks: list[Stack] = []
    for slot, (*inward, down) in enumerate(experts.values()):
        matrices = [_matrix(shard, module) for module in inward]
        if len({_storage(shard, module) for module in inward}) == 1:
            matrices = [fuse(matrices)]
        matrices.append(_matrix(shard, down))
        if not stacks:
            spec = shard.spec(down)
            assert spec.split
            place = spec.place_in_group(shard.group.rank, shard.group.size)
            leaves = [None] * len(matrices[1:]) + [
                separate_leaves(spec.split, spec.shape[1], *place)
            ]
            stacks = [
                shard.kernels.experts.stack(len(experts), like, shard.quantize, each)
                for like, each in zip(matrices, leaves, strict=True)
            ]
        for stack, matrix in zip(stacks, matrices, strict=True):
            stack.put(slot, matrix)
    return Bank(list(experts), stacks[:-1], stacks[-1])


def _matrix(shard: Shard, module: str) -> Tensor | Quantized:
    """This rank's slice of a matrix. If its file has zeros, so has the slice, even if all are 0."""
    matrix, how = shard.matrix(module), _stored(shard, module).quantization
    if isinstance(matrix, Quantized) and matrix.zeros is None and how and how.zeros:
        return replace(matrix, zeros=torch.zeros_like(matrix.scales))
    return matrix


def _storage(shard: Shard, module: str) -> Hashable:
    """What matrices must have in common in order to be stacked or fused."""
    stored = _stored(shard, module)
    how = stored.quantization
    return how and (stored.dtype, how.group, how.scales.dtype, how.zeros is None)


def _stored(shard: Shard, module: str) -> StoredTensor:
    return shard.weights.stored(f"{module}.weight")

"""The routed experts of one layer: which of them a rank holds, and the sum of their results."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.config.expert_placement import ExpertPlacement
from dist_specdec.config.shapes import Activation, ExpertsShape
from dist_specdec.config.summation import PartialSums, separate_leaves
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import TICKETS, Routing, Stack
from dist_specdec.kernels.interface import Unsummed
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.linear import fuse
from dist_specdec.layers.shard import Shard

_Modules = dict[int, list[str]]  # some experts' matrices, by expert, with the down projection last


class Bank(NamedTuple):
    """A rank's slices of experts that are stored alike. Most layers have one bank."""

    experts: list[int]  # by slot: those whose home is here. Any spare slots follow
    slots: int
    inward: list[Stack]  # gate and up side by side, in one stack if they are stored alike
    down: Stack

    @property
    def stacks(self) -> list[Stack]:
        return [*self.inward, self.down]


class RoutedExperts:
    """The weighted sum of each row's experts: `[rows, width]` to the same, on every rank.

    A rank computes the pairs of rows and experts that its group serves, or its slices of those. The
    sum has the same bits however the experts are placed: see `kernels/experts.py`. Between rounds,
    `rank/balancer.py` may read the `loads`, fill spare slots and change the `placement`.
    """

    def __init__(
        self, shard: Shard, module: str, shape: ExpertsShape, activation: Activation
    ) -> None:
        """`module` has the experts under their numbers."""
        self._kernels = shard.kernels
        self._group = shard.group
        self._padding_slot = shard.padding_slot
        self._activation = activation if shape.gated else None
        names = ("gate_proj", "up_proj", "down_proj") if shape.gated else ("up_proj", "down_proj")
        modules = {e: [f"{module}.{e}.{name}" for name in names] for e in range(shape.count)}
        self.placement = _at_home(shard, modules)
        self._expert_group = shard.spec(modules[0][0]).group_of(shard.group.rank, shard.group.size)
        held = {expert: own for expert, own in modules.items() if shard.holds(own[0])}
        self._banks = [_resident_bank(shard, alike) for alike in _by_storage(shard, held)]
        device = shard.kernels.device
        self._shares = [upload(self._shares_of(bank), device) for bank in self._banks]
        self.loads = torch.zeros(shape.count, dtype=torch.int32, device=device)  # pairs computed
        shard.routed.append(self)

    def __call__(self, x: Tensor, routing: Routing, batch: Batch) -> Tensor:
        experts = self._kernels.experts
        sums = experts.zero_sums(*x.shape)
        for bank, shares in zip(self._banks, self._shares, strict=True):
            pairs = experts.dispatch(
                routing, batch, shares, bank.slots, self.loads, self._padding_slot
            )
            features = self._activate([stack.multiply(x, pairs) for stack in bank.inward])
            bank.down.accumulate(sums, features, pairs)
        return experts.total(sums, self._group)

    def place(self, placement: ExpertPlacement) -> None:
        """Serve by another placement. Its copies must be in their slots, on all ranks.

        The tables change in place, so recorded rounds follow.
        """
        self.placement = placement
        for bank, shares in zip(self._banks, self._shares, strict=True):
            shares.copy_(upload(self._shares_of(bank), shares.device))

    def export(self, expert: int) -> list[Tensor]:
        """This rank's slices, if any, of one of its group's own experts, for `adopt`."""
        banks = [bank for bank in self._banks if expert in bank.experts]
        return [s.export(bank.experts.index(expert)) for bank in banks for s in bank.stacks]

    def adopt(self, spare: int, exported: Sequence[Tensor]) -> None:
        """Fill a spare slot with what the same member of another group has exported."""
        [bank] = [bank for bank in self._banks if bank.slots > len(bank.experts)]
        for stack, words in zip(bank.stacks, exported, strict=True):
            stack.adopt(len(bank.experts) + spare, words)

    def _activate(self, products: Sequence[Unsummed]) -> Tensor:
        kernels = self._kernels
        if self._activation is None:
            return kernels.relu(kernels.summed(products[0]), squared=True)
        if len(products) == 1:
            return kernels.sum_and_gate(products[0], self._activation)
        joined = kernels.concat([kernels.summed(product) for product in products])
        return kernels.gated(joined, self._activation)

    def _shares_of(self, bank: Bank) -> list[tuple[int, int, int]]:
        """A bank's table for `ExpertKernels.dispatch`, under the present placement."""
        slots = {expert: slot for slot, expert in enumerate(bank.experts)}
        if bank.slots > len(bank.experts):
            copies = (copy for copy in self.placement.copies if copy.group == self._expert_group)
            slots |= {copy.expert: len(bank.experts) + copy.spare for copy in copies}
        served = self.placement.served_by(self._expert_group)
        shares = [(0, 0, 0)] * len(self.placement.homes)
        for expert, slot in slots.items():
            shares[expert] = slot, served[expert].start, served[expert].stop
        return shares


def _at_home(shard: Shard, modules: _Modules) -> ExpertPlacement:
    """The placement that the manifest gives: every expert at home, and the spare slots empty."""
    specs = [shard.spec(matrices[0]) for matrices in modules.values()]
    spares = [0] * specs[0].groups
    for spec in specs:
        spares[spec.holder or 0] += spec.spares
    kinds = _by_storage(shard, modules)
    copyable = [e for alike in kinds if any(specs[e].spares for e in alike) for e in alike]
    homes = tuple(spec.holder or 0 for spec in specs)
    return ExpertPlacement(homes, tuple(spares), frozenset(copyable), TICKETS)


def _by_storage(shard: Shard, modules: _Modules) -> list[_Modules]:
    """The experts, sorted into those that can share stacks."""
    kinds: defaultdict[Hashable, _Modules] = defaultdict(dict)
    for expert, matrices in modules.items():
        kinds[tuple(_stored(shard, module).storage for module in matrices)][expert] = matrices
    return list(kinds.values())


def _resident_bank(shard: Shard, experts: _Modules) -> Bank:
    """The bank of these experts, which is read unless the rank has it."""
    modules = [module for matrices in experts.values() for module in matrices]
    slots = sum(1 + shard.spec(matrices[0]).spares for matrices in experts.values())
    form = "bank", shard.quantize, slots
    return shard.once(modules, form, lambda: _read_bank(shard, experts, slots))


def _read_bank(shard: Shard, experts: _Modules, slots: int) -> Bank:
    """Read the experts one at a time. The first shows how the stacks must be stored."""
    stacks: list[Stack] = []
    for slot, modules in enumerate(experts.values()):
        matrices = _matrices(shard, modules)
        if not stacks:
            *inward, down = matrices
            new_stack = shard.kernels.experts.stack
            stacks = [new_stack(slots, like, shard.quantize, None) for like in inward]
            stacks.append(new_stack(slots, down, shard.quantize, _leaves(shard, modules[-1])))
        for stack, matrix in zip(stacks, matrices, strict=True):
            stack.put(slot, matrix)
    return Bank(list(experts), slots, stacks[:-1], stacks[-1])


def _leaves(shard: Shard, down: str) -> PartialSums:
    """The leaves of this rank's slice of a down projection, each of which gives a term."""
    spec = shard.spec(down)
    assert spec.split
    member, members = spec.place_in_group(shard.group.rank, shard.group.size)
    return separate_leaves(spec.split, spec.shape[1], member, members)


def _matrices(shard: Shard, modules: list[str]) -> list[Tensor | Quantized]:
    """This rank's slices of one expert, a matrix for each of `Bank.stacks`."""
    *inward, down = (_matrix(shard, module) for module in modules)
    are_alike = len({_stored(shard, module).storage for module in modules[:-1]}) == 1
    return [fuse(inward), down] if are_alike else [*inward, down]


def _matrix(shard: Shard, module: str) -> Tensor | Quantized:
    """This rank's slice of a matrix. If its file has zeros, so has the slice, even if all are 0."""
    matrix, how = shard.matrix(module), _stored(shard, module).quantization
    if isinstance(matrix, Quantized) and matrix.zeros is None and how and how.zeros:
        return replace(matrix, zeros=torch.zeros_like(matrix.scales))
    return matrix


def _stored(shard: Shard, module: str) -> StoredTensor:
    return shard.weights.stored(f"{module}.weight")

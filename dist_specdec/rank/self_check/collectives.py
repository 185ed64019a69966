"""Checks of a group's collectives against results that each rank computes alone, from seeds.

A check makes all of its calls before it compares, so that no rank leaves the others waiting.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.config.sharding import INPUTS, MIN_GRAIN, Split
from dist_specdec.config.summation import Reduction, divide_sum, in_rank_order
from dist_specdec.kernels.experts import STEP
from dist_specdec.kernels.interface import Kernels
from dist_specdec.parallel.group import SLICED_BYTES, Group, add_parts
from dist_specdec.parallel.peer_memory import BANK_FLOATS
from dist_specdec.rank.self_check.arithmetic import chunks, require_alike
from dist_specdec.rank.self_check.stand_in import LoadedStandIn, StandIn
from dist_specdec.rank.self_check.verdicts import require_close, require_same

_SMALL = 1024  # floats
_LARGE = SLICED_BYTES // 4  # where NCCL takes other algorithms too
_REORDERED = 1e-5  # the share of a row's length that another order of additions may change
_BURST = 4  # times that the sizes follow each other with no wait on the host between them


def _seeded(group: Group, floats: int, seed: int, device: torch.device) -> Tensor:
    """Every rank's values, `[size, floats]`. A CPU draws them, since GPUs of two kinds differ."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(group.size, floats, generator=generator).to(device)


def _message(
    group: Group, floats: int, seed: int, device: torch.device
) -> tuple[Tensor, Reduction, Tensor]:
    """This rank's `[parts, 1, floats]`, the tree that adds all ranks' parts, and their sum."""
    leaves = 4 * group.size
    divided = divide_sum(Split(INPUTS, leaves), leaves * MIN_GRAIN, group.rank, group.size)
    assert divided
    sums, reduction = divided
    parts = _seeded(group, reduction.room * floats, seed, device).view(group.size, -1, 1, floats)
    own = parts[group.rank, : len(sums.subtrees)].clone()
    return own, reduction, add_parts(parts.flatten(0, 1), reduction)


def check_transport(groups: Sequence[Group], exact: bool, device: torch.device) -> None:
    """All-gather, broadcast, and the all-reduce that gathers or slices, or else NCCL's own."""
    same, close = [], []
    for group in groups:
        for floats in _SMALL, _LARGE:
            values = _seeded(group, floats, 0, device)
            same.append((group.all_gather(values[group.rank]), values, "an all-gather"))
            for source in 0, group.size - 1:
                sent = group.broadcast(values[group.rank].clone(), source)
                same.append((sent, values[source], "a broadcast"))
            own, reduction, total = _message(group, floats, 1, device)
            same.append((group.all_reduce(own, reduction, True), total, "an all-reduce"))
            if not exact:
                own = values[group.rank].clone().view(1, 1, -1)
                found = group.all_reduce(own, in_rank_order(group.size), False)
                close.append((found, values.sum(0, keepdim=True)))
                # As the experts' sums are: in fixed point, and so exact in any order.
                terms = (values.double() / STEP).round() * STEP
                own = terms[None, group.rank].clone()
                found = group.all_reduce(own, in_rank_order(group.size), False)
                same.append((found, terms.sum(0), "an all-reduce in fp64"))
    for found, wanted, name in same:
        require_same([found], [wanted], f"{name} gave a wrong result")
    for found, wanted in close:
        require_close([found], [wanted], _REORDERED, "an all-reduce is off")


def check_peer_access(groups: Sequence[Group], kernels: Kernels) -> None:
    """One small sum over peer memory. Where flags never arrive, only this one waits in vain."""
    _check_peer_sums([(group, _SMALL) for group in groups], kernels)


def check_peer_turns(groups: Sequence[Group], kernels: Kernels) -> None:
    """Sums of one shot, of two, and of several turns a channel, hard on each other's heels."""
    calls = []
    for group in groups:
        assert group.peer_memory
        large = group.peer_memory.channels * BANK_FLOATS
        calls += [(group, floats) for floats in (_SMALL, large, _SMALL, large // 4)] * _BURST
    _check_peer_sums(calls, kernels)


def _check_peer_sums(calls: list[tuple[Group, int]], kernels: Kernels) -> None:
    """Each call is a group, and the most floats that a rank of it sends."""
    messages = []
    for seed, (group, floats) in enumerate(calls):
        room = _message(group, 1, 0, kernels.device)[1].room
        messages.append((group, *_message(group, floats // room // 16 * 16, seed, kernels.device)))
    found = [kernels.all_reduce(own, group, reduction) for group, own, reduction, _ in messages]
    require_same(found, [total for *_, total in messages], "a sum was wrong or never arrived")


def check_peer_layers(stand_ins: Sequence[StandIn], kernels: Kernels) -> None:
    """A model's passes over peer memory, against the same passes without it."""
    results = []
    for stand_in in stand_ins:
        model, group = LoadedStandIn(stand_in, kernels), stand_in.group
        batches = [model.batch(model.all_tokens, positions) for positions in chunks(model.rows)]
        memory, group.peer_memory = group.peer_memory, None
        wanted = [each for batch in batches for each in model.forward(batch)]
        group.peer_memory = memory
        found = [each for batch in batches for each in model.forward(batch)]
        results.append((stand_in, found, wanted))
    for stand_in, found, wanted in results:
        require_alike(stand_in, found, wanted, "a layer's result differs from that over NCCL")

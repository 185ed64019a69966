"""Checking a plan against the memory that is really free, before a weight is read."""

import gc
import logging
import math
import socket
import time
import zlib
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import psutil
import torch

from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import ConfigError
from dist_specdec.parallel.group import Group
from dist_specdec.planning.grouping import uneven_experts
from dist_specdec.planning.memory import (
    as_settled,
    gib,
    kv_bytes,
    room_for_kv,
    shard_bytes,
    weight_bytes,
)
from dist_specdec.planning.working_memory import working_bytes

log = logging.getLogger(__name__)

_PACKED = 0.75  # the least that the CPU kernels make of a plain matrix
_RELEASE_S = 60  # less than the ranks wait for each other when they form groups
_POLL_S = 0.5


def free_memory(device: torch.device) -> int:
    """The bytes that could be allocated on a device now."""
    if device.type == "cuda":
        gc.collect()  # a closed engine's drafter is in a cycle, with its weights and KV
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available + psutil.swap_memory().free


def host_number() -> int:
    """This host's name as a number, by which ranks find out which of them share its memory."""
    return zlib.crc32(socket.gethostname().encode())


def await_memory(plan: Plan, rank: int, device: torch.device, waiting: Callable[[], None]) -> None:
    """Wait for a GPU's memory, which a killed rank may still hold as its replacement starts.

    Gives up quietly: `fit` then refuses on every rank alike.
    """
    if device.type != "cuda" or _fits(plan, rank, free := free_memory(device)):
        return
    most = torch.cuda.mem_get_info(device)[1] - torch.cuda.memory_reserved(device)
    if not _fits(plan, rank, most):  # no other process is to blame
        return
    log.warning(
        "Rank %d's GPU has only %s free; waiting up to %d s for another process to release it",
        *(rank, gib(free), _RELEASE_S),
    )
    deadline = time.monotonic() + _RELEASE_S
    while time.monotonic() < deadline:
        waiting()
        time.sleep(_POLL_S)
        before, free = free, free_memory(device)
        if free <= before and _fits(plan, rank, free):  # pools are sized once all of it is back
            return


def fit(plan: Plan, world: Group, device: torch.device, loaded: int = 0) -> Plan:
    """The plan, sized for the ranks' free memory. All ranks call this, and get the same answer.

    `loaded` is the bytes of the plan's weights that this rank holds already.
    """
    if device.type == "meta":
        return plan
    local = torch.tensor([free_memory(device), loaded, host_number()])
    free, held, hosts = world.all_gather(local.to(device)).T.tolist()
    if device.type == "cuda":
        return fit_gpus(plan, [sum(both) for both in zip(free, held, strict=True)])
    for host in dict.fromkeys(hosts):  # KV is not counted: it is taken only as it fills
        ranks = [rank for rank, place in enumerate(hosts) if place == host]
        needed = sum(max(0, _least_on_cpu(plan, rank) - held[rank]) for rank in ranks)
        if needed > (most := max(free[rank] for rank in ranks)):
            raise ConfigError(
                f"the weights need at least {gib(needed)} on rank {ranks[0]}'s host, which has "
                f"{gib(most)} free; use a quantized checkpoint or more hosts"
            )
    return plan


def bytes_held(plan: Plan, rank: int, held: Set[StoredTensor]) -> int:
    """About how many bytes of its weights a rank has, if it holds its part of these tensors."""

    def share(checkpoint: Checkpoint, ranks: range) -> float:
        wanted = checkpoint.read_by(ranks.index(rank), len(ranks)) if rank in ranks else ()
        sizes = {tensor: math.prod(tensor.shape) for tensor in wanted}
        return sum(sizes[tensor] for tensor in held & sizes.keys()) / (sum(sizes.values()) or 1)

    if not held:
        return 0
    target = weight_bytes(plan, rank, draft=False)
    total = target * share(plan.target, plan.placement.target)
    if plan.draft:
        total += (_weights(plan, rank) - target) * share(
            plan.draft.checkpoint, plan.placement.draft
        )
    return round(total)


def fit_gpus(plan: Plan, free: Sequence[int]) -> Plan:
    """The plan for GPUs with this much free. Without `kv_cache_memory`, KV fills the fullest."""
    rooms = []
    for rank, available in enumerate(free):
        weights = _weights(plan, rank)
        rooms.append(room_for_kv(plan, available, weights))
        if not _fits(plan, rank, available):
            remedy = "lower kv_cache_memory or max_seq_len, " if weights < available else ""
            problem = (
                f"rank {rank} needs {gib(weights)} for weights, {gib(_kv(plan, rank))} for KV and "
                f"about {gib(working_bytes(plan))} to work in, but its GPU has {gib(available)} "
                f"free; {remedy}raise tp, or use a quantized checkpoint (see `dist-specdec plan`)"
            )
            raise ConfigError(". ".join(filter(None, [problem, uneven_experts(plan)])))
    return as_settled(plan, min(rooms) // len(plan.variants))


def _fits(plan: Plan, rank: int, free: int) -> bool:
    weights = _weights(plan, rank)
    automatic = plan.options.kv_cache_memory is None
    room = room_for_kv(plan, free, weights) if automatic else free - weights
    return _kv(plan, rank) <= room


def _least_on_cpu(plan: Plan, rank: int) -> float:
    """The least memory that a rank's weights take. Packing does not shrink quantized ones."""
    tensors = {name: tensor for name, tensor in plan.target.tensors.items() if tensor.quantization}
    quantized = replace(plan.target, tensors=tensors)
    ranks = plan.placement.target
    fixed = shard_bytes(quantized, plan.dtype, rank, len(ranks)) if rank in ranks else 0
    return fixed + _PACKED * (_weights(plan, rank) - fixed)


def _kv(plan: Plan, rank: int) -> int:
    return sum(kv_bytes(each, rank) for each in plan.variants)


def _weights(plan: Plan, rank: int) -> int:
    # Drafts that differ only in their wiring share their weights.
    distinct = {
        each.draft and tuple(each.draft.checkpoint.tensors.values()): each for each in plan.variants
    }
    drafts = sum(weight_bytes(each, rank, draft=True) for each in distinct.values())
    return weight_bytes(plan, rank, draft=False) + drafts

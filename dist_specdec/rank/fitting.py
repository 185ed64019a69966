"""Holding plans against the memory that is really free, before a weight is read."""

import gc
import socket
import zlib
from collections.abc import Sequence

import psutil
import torch

from dist_specdec.errors import ConfigError
from dist_specdec.parallel.group import Group
from dist_specdec.spec.memory import (
    as_settled,
    gib,
    kv_bytes,
    room_for_kv,
    weight_bytes,
    working_bytes,
)
from dist_specdec.spec.plan import Plan

_PACKED = 0.75  # the least that the CPU kernels make of a matrix


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # a closed engine's drafter is in a cycle, with its weights and KV
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available + psutil.swap_memory().free


def fit(plans: Sequence[Plan], world: Group, device: torch.device) -> Sequence[Plan]:
    """Every rank of the world calls this, and gets the same plans or the same error."""
    if device.type == "meta":
        return plans
    mine = torch.tensor([free_memory(device), zlib.crc32(socket.gethostname().encode())])
    free, hosts = world.all_gather(mine.to(device)).T.tolist()
    if device.type == "cuda":
        return fit_gpus(plans, free)
    for host in dict.fromkeys(hosts):  # KV is not counted: it is taken only as it fills
        ranks = [rank for rank, own in enumerate(hosts) if own == host]
        needed = _PACKED * sum(_weights(plans, rank) for rank in ranks)
        if needed > (most := max(free[rank] for rank in ranks)):
            raise ConfigError(
                f"the weights need at least {gib(needed)} on rank {ranks[0]}'s host, which has "
                f"{gib(most)} free; use a quantized checkpoint or more hosts"
            )
    return plans


def fit_gpus(plans: Sequence[Plan], free: Sequence[int]) -> Sequence[Plan]:
    """Without `kv_cache_memory`, the pools grow to fill what the fullest GPU has left."""
    plan, rooms = plans[0], []
    automatic = plan.options.kv_cache_memory is None
    for rank, own in enumerate(free):
        weights, kv = _weights(plans, rank), sum(kv_bytes(each, rank) for each in plans)
        rooms.append(room_for_kv(plan, own, weights))
        if kv > (rooms[-1] if automatic else own - weights):
            remedy = "lower kv_cache_memory or max_seq_len, " * (weights < own)
            raise ConfigError(
                f"rank {rank} needs {gib(weights)} for weights, {gib(kv)} for KV and about "
                f"{gib(working_bytes(plan))} to work in, but its GPU has {gib(own)} free; "
                f"{remedy}raise tp, or use a quantized checkpoint (see `dist-specdec plan`)"
            )
    return as_settled(plans, min(rooms) // len(plans))


def _weights(plans: Sequence[Plan], rank: int) -> int:
    # Drafts that differ only in their wiring share their weights.
    distinct = {
        plan.draft and tuple(plan.draft.checkpoint.tensors.values()): plan for plan in plans
    }
    drafts = sum(weight_bytes(plan, rank, draft=True) for plan in distinct.values())
    return weight_bytes(plans[0], rank, draft=False) + drafts

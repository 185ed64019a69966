"""The way back from an update of the weights, which must be sure before anything is given up.

If the ranks have room, the old weights stay in memory until the new ones are read. If not, they are
dropped first, and the way back is to read their files again.
"""

import math
from pathlib import Path

import torch

from dist_specdec.checkpoint.weights import check_files_unchanged
from dist_specdec.config.plan import Plan
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.parallel.group import Group
from dist_specdec.planning.memory import gib, kv_bytes, weight_bytes
from dist_specdec.rank.fitting import free_memory, host_number

_LOADING_BYTES = 4  # for each value of the largest tensor: as it is read, and as it is packed
_CGROUP = Path("/sys/fs/cgroup")  # a container's own, under cgroup v2


def can_keep_old_weights(old: Plan, new: Plan, world: Group, device: torch.device) -> bool:
    """Whether every rank has room for both. Raises a `ConfigError` if there is no way back.

    All ranks call this together, while they still have their KV, and get the same answer.
    """
    if not (shortage := _shortage(old, new, world, device)):
        return True
    problem = None
    try:
        check_files_unchanged(old.stored_tensors - new.stored_tensors)
    except CheckpointError as error:
        problem = str(error)
    if problems := [each for each in world.exchange(problem, device) if each]:
        raise ConfigError(
            f"there is no room for the new weights beside the old ({shortage}), and if they failed "
            f"to load, the old could not be read again: {problems[0]}. Save each checkpoint to a "
            "new folder, and keep the last one until its successor serves"
        )
    return False


def _shortage(old: Plan, new: Plan, world: Group, device: torch.device) -> str | None:
    """Which rank lacks the memory to read the new weights beside the old, if any does."""
    if device.type == "cuda":  # the KV pool is freed first
        memory = [world.rank, free_memory(device) + kv_bytes(old, world.rank)]
    else:  # a host's ranks share its memory, of which KV takes little until it fills
        memory = [host_number(), _within_container(free_memory(device))]
    local = torch.tensor([*memory, bytes_to_read(old, new, world.rank)], device=device)
    places, free, needed = world.all_gather(local).T.tolist()
    for rank, place in enumerate(places):
        total = sum(size for size, other in zip(needed, places, strict=True) if other == place)
        if total > free[rank]:
            return f"they need {gib(total)} where rank {rank} has {gib(free[rank])}"
    return None


def bytes_to_read(old: Plan, new: Plan, rank: int) -> int:
    """The most that reading the new weights takes on a rank. A changed model counts in full."""
    changed = new.stored_tensors - old.stored_tensors
    size = 0
    if not changed.isdisjoint(new.target.tensors.values()):
        size += weight_bytes(new, rank, draft=False)
    if new.draft and not changed.isdisjoint(new.draft.checkpoint.tensors.values()):
        size += weight_bytes(new, rank, draft=True)
    if not size:
        return 0
    return size + _LOADING_BYTES * max(math.prod(tensor.shape) for tensor in changed)


def _within_container(free: int) -> int:
    """A host's free memory, or less below a container's limit, past which a rank is killed."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(used["anon"]) - int(used["shmem"]))
    except (OSError, ValueError, KeyError):  # no limit is written as "max"
        return free

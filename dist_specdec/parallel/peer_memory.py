"""GPU memory that all ranks of a group on one host can write, for an all-reduce without NCCL.

Each rank has a buffer of independent channels. A channel holds a flag for each sender, and then two
banks of floats. `kernels/triton/peer_reduce.py` takes turns on them.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dist_specdec.parallel.shared_memory import host_identity

CHANNELS = 128  # one for each program, and so few that a GPU runs them all at once
MAX_RANKS = 16  # whose int64 flags fill one cache line
FLAG_FLOATS = 2 * MAX_RANKS
BANK_FLOATS = 8192
CHANNEL_FLOATS = FLAG_FLOATS + 2 * BANK_FLOATS
_PAST_ALL_TURNS = 1 << 62
_RELEASE_PAUSE_S = 0.01

# torch pairs the members' rendezvous through their store, by how many each process has made. This
# mirrors that count. Where counts differ, newer releases can meet through the group instead.
_rendezvous_made = 0
_THROUGH_GROUP = "use_pg_for_symm_mem_rendezvous"


@dataclass
class PeerMemory:
    """One rank's view of its group's buffers, which start as zeros. `Group.peer_memory` holds it.

    For tracing, `PeerMemory(torch.empty(size, dtype=torch.int64, device="meta"))` is enough.
    """

    addresses: torch.Tensor  # int64 `[size]`: where each rank's buffer is mapped in this process
    mapping: Any = None  # whatever keeps those addresses valid
    channels: int = CHANNELS
    # How often a wait polls before it gives NaN, after which the buffers are out of step for good.
    # 0 is for ever, as with NCCL in a graph: the driver's `step_timeout` then ends the ranks.
    patience: int = 0
    own: torch.Tensor | None = None  # this rank's buffer

    def release(self, rank: int, drained: threading.Event) -> None:
        """Free this rank's kernels from their waits, until the device has `drained`. Sums go wrong.

        This raises the peers' flags for them. It does so again and again, since a peer that still
        runs writes its own. It only copies, on a stream of its own: a new kernel might not start.
        """
        assert self.own is not None
        flags = self.own.view(torch.int64).view(self.channels, -1)[:, : len(self.addresses)]
        raised = torch.full(flags.shape[1:], _PAST_ALL_TURNS)
        stream = torch.cuda.Stream(flags.device) if flags.is_cuda else None
        with torch.inference_mode(), torch.cuda.stream(stream):
            while not drained.wait(_RELEASE_PAUSE_S):
                for channel in flags:
                    for peers in channel[:rank], channel[rank + 1 :]:
                        peers.copy_(raised[: len(peers)])


class Unreachable(Exception):
    """Ranks on one host cannot map each other's memory. All of them raise it, with one cause."""


def connect(
    processes: dist.ProcessGroup, device: torch.device, exchange: Callable[[Any], list[Any]]
) -> PeerMemory | None:
    """Map all members' buffers, or return None if they span hosts or the user forbids it.

    All members call this together. `exchange` is `Group.exchange`.
    """
    wanted = processes.size() <= MAX_RANKS and os.environ.get("NCCL_P2P_DISABLE", "0") == "0"
    hosts = exchange(" ".join(host_identity()) if wanted else None)
    if None in hosts or len(set(hosts)) > 1:
        return None

    def on_all_ranks(action: Callable[[], Any]) -> Any:
        """Go on only if it works everywhere, since the next action waits for every member."""
        result = failure = None
        try:
            result = action()
        except (RuntimeError, ImportError, Unreachable) as error:
            failure = str(error).partition("\n")[0] or repr(error)
        if cause := next(filter(None, exchange(failure)), None):
            raise Unreachable(cause)
        return result

    gpus = exchange((device.index, _uuid(device.index)))
    on_all_ranks(lambda: _require_access(device, gpus))
    buffer = on_all_ranks(lambda: _allocate(device))
    if len(set(exchange(rendezvous_made()))) > 1:  # some members have outlived earlier peers
        on_all_ranks(lambda: setattr(processes, _THROUGH_GROUP, True))
    handle = on_all_ranks(lambda: _rendezvous(buffer, processes))
    addresses = torch.tensor(handle.buffer_ptrs, dtype=torch.int64, device=device)
    return PeerMemory(addresses, handle, own=buffer)


def rendezvous_made() -> int:
    """How often this process has tried to map its peers' buffers."""
    return _rendezvous_made


def can_meet_new_peers() -> bool:
    """Whether this process could still `connect` with one that has just started."""
    return not rendezvous_made() or hasattr(dist.ProcessGroup, _THROUGH_GROUP)


def _rendezvous(buffer: torch.Tensor, processes: dist.ProcessGroup) -> Any:
    global _rendezvous_made
    _rendezvous_made += 1
    return _symmetric_memory().rendezvous(buffer, processes)


def _uuid(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


def _require_access(device: torch.device, gpus: list[Any]) -> None:
    """Ask about each (index, UUID) first, since mapping one out of reach can kill the process."""
    for index, uuid in gpus:
        if index >= torch.cuda.device_count() or _uuid(index) != uuid:
            raise Unreachable("the ranks are not all shown the same GPUs (CUDA_VISIBLE_DEVICES)")
        if index != device.index and not torch.cuda.can_device_access_peer(device.index, index):
            raise Unreachable(f"GPU {device.index} has no peer access to GPU {index}")


def _allocate(device: torch.device) -> torch.Tensor:
    """This rank's buffer, with its zeros written before any peer can raise a flag in it."""
    # Multicast would add in the switch's order, so its set-up could only do harm.
    os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    buffer = _symmetric_memory().empty(
        CHANNELS * CHANNEL_FLOATS, dtype=torch.float32, device=device
    )
    buffer.zero_()
    torch.cuda.synchronize(device)
    return buffer


def _symmetric_memory() -> Any:
    """torch's allocator of such buffers. It is private, so a start must survive its absence."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory

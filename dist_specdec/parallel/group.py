"""Groups of ranks, and the collectives between their members."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dist_specdec.config.summation import Reduction
from dist_specdec.errors import ConfigError
from dist_specdec.parallel import peer_memory, shared_memory
from dist_specdec.parallel.abort import Abort, Aborted
from dist_specdec.parallel.peer_memory import PeerMemory
from dist_specdec.parallel.rendezvous import STORE_PATIENCE
from dist_specdec.parallel.shared_memory import SharedMemory

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # the older name
SLICED_BYTES = 1 << 20  # beyond this, a sum's traffic matters more than its latency
LOADING_S = 3600  # the driver notices a stalled load sooner
_ARRIVAL = timedelta(minutes=2)  # ranks may arrive far apart, however short a step must be
_ABORT_POLL = timedelta(milliseconds=100)  # how soon a wait for gloo notices an abort
_ARRIVAL_POLL_S = 0.01


def add_parts(parts: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    """Sum `[places, n]` to `[n]`, in the reduction's order, which fixes the rounding."""
    stack: list[torch.Tensor] = []
    for place, additions in zip(reduction.places, reduction.additions, strict=True):
        total = parts[place]
        for _ in range(additions):
            total = stack.pop() + total
        stack.append(total)
    return stack.pop()


def _padded(parts: torch.Tensor, room: int, slices: int = 1) -> torch.Tensor:
    """`[parts, n]`, filled up with zeros to `room` parts that divide into so many `slices`."""
    padding = 0, -parts.shape[1] % slices, 0, room - len(parts)
    return F.pad(parts, padding) if any(padding) else parts


class Group:
    """The ranks that share a model, as one of them sees it. Layers and kernels call it.

    `rank` counts within the group. CPU ranks on one host exchange data through `shared`, and others
    through `processes`. A group of one needs no transport. GPU ranks on one host may also have
    `peer_memory`, in which the Triton kernels do small all-reduces themselves. Setting `abort`
    ends any wait for a peer, after which the group is of no use.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        processes: dist.ProcessGroup | None = None,
        shared: SharedMemory | None = None,
        abort: Abort | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.shared = shared
        self.peer_memory: PeerMemory | None = None
        self._processes = processes
        self._abort = abort or Abort()
        # Time in collectives, waiting included. An array, so that native code can add to it.
        self.seconds = np.zeros(1)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Stack every rank's `x` in rank order: `[...]` to `[size, ...]`."""
        if self.size == 1:
            return x[None]
        began = time.perf_counter()
        if self.shared:
            local = x.numpy()
            raw = self.shared.all_gather(local.ravel().view(np.uint8))
            gathered = torch.from_numpy(raw.view(local.dtype).reshape(self.size, *local.shape))
        else:
            gathered = x.new_empty(self.size, *x.shape)
            self._run(_all_gather, gathered.view(-1), x.reshape(-1))
        self.seconds[0] += time.perf_counter() - began
        return gathered

    def all_agree(self, flag: bool, device: torch.device) -> bool:
        """Whether `flag` is true on every member. On the meta device, just `flag`."""
        if self.size == 1 or device.type == "meta":
            return flag
        return bool(self.all_gather(torch.tensor([flag], dtype=torch.int32, device=device)).all())

    def exchange(self, value: Any, device: torch.device) -> list[Any]:
        """Every member's `value` in rank order, by way of JSON and of tensors on `device`."""
        text = json.dumps(value).encode()
        longest = int(self.all_gather(torch.tensor([len(text)], device=device)).max())
        padded = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device)
        return [json.loads(bytes(row)) for row in self.all_gather(padded).tolist()]

    def all_reduce(
        self,
        parts: torch.Tensor,
        reduction: Reduction,
        exact: bool,
        add: Callable[[torch.Tensor, Reduction], torch.Tensor] = add_parts,
    ) -> torch.Tensor:
        """Sum all ranks' `[parts, ...]` to `[...]`, perhaps in place. Missing parts are zero.

        A ring's order of addition depends on where an element lies, so `exact` avoids the ring.
        Then the ranks exchange their parts, and `add` sums them as `add_parts` does.
        """
        if self.size == 1:
            return parts[0]
        sent, room = parts.flatten(1), reduction.room
        large = self.size > 2 and room * sent.shape[1] * sent.itemsize >= SLICED_BYTES
        if self.shared:
            # In the same turns as `collective.c`, which a peer may be running.
            turns = _padded(sent, room).split(shared_memory.SLOT_FLOATS // room, 1)
            total = torch.cat([add(self.all_gather(t).flatten(0, 1), reduction) for t in turns])
        elif exact and large and self._processes:
            # Each rank adds up one slice of every part.
            own = add(self._exchange_slices(sent, room).flatten(0, 1), reduction)
            total = self.all_gather(own).flatten()[: sent.shape[1]]
        elif exact:
            total = add(self.all_gather(_padded(sent, room)).flatten(0, 1), reduction)
        else:
            [total] = _padded(sent, room)
            began = time.perf_counter()
            self._run(dist.all_reduce, total)
            self.seconds[0] += time.perf_counter() - began
        return total.view(parts.shape[1:])

    def _exchange_slices(self, parts: torch.Tensor, room: int) -> torch.Tensor:
        """This rank's slice of all ranks' parts: `[parts, n]` to `[size, room, n / size]`.

        Zeros fill the last slice. At most two copies exist at once, as the memory plan assumes.
        """
        began = time.perf_counter()
        outgoing = _padded(parts, room, self.size).unflatten(1, (self.size, -1))
        outgoing = outgoing.transpose(0, 1).contiguous()
        incoming = torch.empty_like(outgoing)
        self._run(dist.all_to_all_single, incoming, outgoing)
        self.seconds[0] += time.perf_counter() - began
        return incoming

    def broadcast(self, x: torch.Tensor, source: int) -> torch.Tensor:
        """The `x` of the member `source`. The others pass a buffer of the same shape and dtype."""
        if self.size == 1 or self.shared:
            return self.all_gather(x)[source]
        began = time.perf_counter()
        self._run(partial(dist.broadcast, group_src=source), x)
        self.seconds[0] += time.perf_counter() - began
        return x

    def connect_peer_memory(self, device: torch.device) -> None:
        """Set `peer_memory` if the members are GPUs of one host. All call this together."""
        if self._processes and device.type == "cuda":
            exchange = partial(self.exchange, device=device)
            self.peer_memory = peer_memory.connect(self._processes, device, exchange)
            if memory := self.peer_memory:
                self._abort.on_set(partial(memory.release, self.rank, self._abort.drained))

    def set_timeout(self, seconds: float) -> None:
        """Limit how long a collective of the process group waits for a peer."""
        if self._processes:
            self._processes.set_timeout(timedelta(seconds=seconds))

    def _run(self, collective: Callable[..., Any], *tensors: torch.Tensor) -> None:
        """Run one of torch's collectives in the process group.

        gloo cannot abort one, so this waits for it a little at a time, and may leave it behind.
        """
        if tensors[0].device.type != "cpu":
            collective(*tensors, group=self._processes)
            return
        work = collective(*tensors, group=self._processes, async_op=True)
        while not work.is_completed():
            try:
                self._abort.check()
            except Aborted:
                threading.Thread(target=_outwait, args=(work, self._processes), daemon=True).start()
                raise
            with contextlib.suppress(RuntimeError):  # time is up, or the wait below raises it again
                work.wait(_ABORT_POLL)
        work.wait()


def _outwait(work: dist.Work, processes: dist.ProcessGroup) -> None:
    """Hold a group until its abandoned collective fails, since freeing it would wait for that.

    It fails when the peer is killed, or else at the group's timeout.
    """
    with contextlib.suppress(RuntimeError):
        work.wait()


def form_groups(
    store: dist.Store | None,
    rank: int,
    members: list[range],
    device: torch.device,
    timeout: float,
    exact: bool = True,
    abort: Abort | None = None,
) -> dict[range, Group]:
    """Join the groups that `rank` is in. `members[0]` is the world; all ranks call this alike.

    GPU ranks warm up together, so the first to load waits in a collective for the last. Their
    groups allow for that until `set_timeout`.
    """
    if len(members[0]) == 1:
        return {members[0]: Group()}
    if abort and store:
        _await_arrivals(store, rank, members[0], abort)
    abort = abort or Abort()
    gpus = [device.index] if device.type == "cuda" else None
    if gpus and store:
        _refuse_shared_gpus(store, rank, members[0], device)
    if gpus and exact:
        # NVLink's switch can only add in its own order, and its all-gather has permuted ranks.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    backend = "nccl" if gpus else "gloo"
    limit = timedelta(seconds=timeout)
    patience = max(limit, _ARRIVAL)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=len(members[0]), timeout=patience
    )
    if gpus and (world := dist.group.WORLD):
        abort.on_set(world.abort)
    abort.check()  # NCCL connects on first use, and aborting it sooner may not prevent that
    dist.barrier(device_ids=gpus)
    if gpus:
        limit = timedelta(seconds=LOADING_S)
    groups = {}
    for ranks in dict.fromkeys(ranks for ranks in members if ranks):
        processes = dist.new_group(list(ranks), timeout=limit)
        if rank in ranks:
            assert isinstance(processes, dist.ProcessGroup)
            index = ranks.index(rank)
            shared = None
            if gpus and len(ranks) > 1:
                abort.on_set(processes.abort)
                abort.check()
                # NCCL connects on first use: do so before ranks drift apart or measure memory.
                dist.barrier(processes, device_ids=gpus)
            elif len(ranks) > 1:
                shared = _share_memory(processes, index, len(ranks), timeout, abort)
            groups[ranks] = Group(index, len(ranks), processes, shared, abort)
    return groups


def leave_groups() -> None:
    """Destroy this process's process groups, if it has any."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _await_arrivals(store: dist.Store, rank: int, world: range, abort: Abort) -> None:
    """Wait until all ranks are about to form groups. Unlike torch's waits, this hears `abort`."""
    store.set(f"arrived/{rank}", "yes")
    seconds = STORE_PATIENCE.total_seconds()
    deadline = time.monotonic() + seconds
    while not store.check([f"arrived/{peer}" for peer in world]):
        abort.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"a peer did not come to form the groups within {seconds:g} s")
        time.sleep(_ARRIVAL_POLL_S)


def _refuse_shared_gpus(store: dist.Store, rank: int, world: range, device: torch.device) -> None:
    """Raise a `ConfigError` on every rank if two of them are on one GPU.

    Each of a node's ranks may be shown one GPU, and only its UUID says if that is the same.
    """
    uuid = torch.cuda.get_device_properties(device).uuid
    store.set(f"gpu/{rank}", f"GPU {uuid} on {socket.gethostname()}")
    owners: dict[str, int] = {}
    for peer in world:
        gpu = store.get(f"gpu/{peer}").decode()
        if owners.setdefault(gpu, peer) != peer:
            raise ConfigError(
                f"ranks {owners[gpu]} and {peer} are both on {gpu}, but NCCL needs a GPU for each "
                "rank; start fewer ranks on that node, show it more GPUs (CUDA_VISIBLE_DEVICES), "
                "or use --device cpu"
            )


def _share_memory(
    processes: dist.ProcessGroup, rank: int, size: int, timeout: float, abort: Abort
) -> SharedMemory | None:
    """A segment that every member has mapped, or None if they are not all on one host."""

    def exchange(local: Any) -> list[Any]:
        values: list[Any] = [None] * size
        dist.all_gather_object(values, local, group=processes)
        return values

    hosts = exchange(shared_memory.host_identity() if shared_memory.SUPPORTED else None)
    if None in hosts or len(set(hosts)) > 1:
        return None
    descriptor = shared_memory.create_segment(size)  # rank 0's is the one used
    try:
        path = exchange(f"/proc/{os.getpid()}/fd/{descriptor}")[0]
        shared = None
        try:
            shared = SharedMemory(path, rank, size, timeout, abort)
        finally:
            all_mapped = all(exchange(shared is not None))
        return shared if all_mapped else None
    except OSError:
        return None
    finally:
        os.close(descriptor)

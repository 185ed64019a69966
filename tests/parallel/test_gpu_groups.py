"""Setting up groups of GPUs, with stand-ins for the GPUs, NCCL and torch's symmetric memory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from dist_specdec.parallel import peer_memory
from dist_specdec.parallel.abort import Abort, Aborted
from dist_specdec.parallel.group import form_groups
from dist_specdec.rank.survivor import Survivor
from tests.parallel.test_all_reduce import across_hosts

CPU = torch.device("cpu")
this_thread = threading.local()


@pytest.fixture(autouse=True)
def bare_environment():
    with mock.patch.dict(os.environ):
        for name in "NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE":
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("exact", "users", "seen"), [(True, None, "0"), (True, "1", "1"), (False, None, None)]
)
def test_nvls_is_off_before_nccl_starts_if_exact_and_left_to_us(exact, users, seen, monkeypatch):
    def start_nccl(*_, **__):
        raise InterruptedError(os.environ.get("NCCL_NVLS_ENABLE"))

    monkeypatch.setattr(dist, "init_process_group", start_nccl)
    if users:
        os.environ["NCCL_NVLS_ENABLE"] = users
    with pytest.raises(InterruptedError) as started:
        form_groups(None, 0, [range(2)], torch.device("cuda", 0), 5, exact)
    assert started.value.args == (seen,)


@pytest.mark.parametrize("device", [CPU, torch.device("cuda", 0)], ids=str)
def test_an_abort_ends_the_wait_for_a_rank_that_never_comes(device, monkeypatch):
    monkeypatch.setattr(dist, "init_process_group", mock.Mock(side_effect=InterruptedError))
    store, abort = dist.HashStore(), Abort()
    threading.Timer(0.05, abort.set).start()
    with pytest.raises(Aborted):
        form_groups(store, 0, [range(2)], device, 5, abort=abort)


def test_an_abort_while_nccl_starts_reaches_it_and_no_collective_follows(monkeypatch):
    abort, world = Abort(), mock.Mock()
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: abort.set())
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    monkeypatch.setattr(dist, "barrier", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(Aborted):
        form_groups(None, 0, [range(2)], torch.device("cuda", 0), 5, abort=abort)
    abort.finish()
    world.abort.assert_called_once_with()


class Processes:
    """A process group with torch's switch for the rendezvous, which may be broken on one rank."""

    def __init__(self, size):
        self.size = lambda: size

    def _switch(self, on):
        if isinstance(fault := this_thread.machine["switch"], Exception):
            raise fault
        this_thread.machine["switched"].append(on)

    use_pg_for_symm_mem_rendezvous = property(fset=_switch)


@pytest.fixture
def switched():
    return []


@pytest.fixture
def connect(monkeypatch, switched):
    """Connects three ranks. What rank 1 alone sees of its machine can be changed."""
    machine = {
        "host": ("host",),
        "gpus": "abc",
        "access": True,
        "allocation": None,
        "rendezvous": None,
        "earlier": 0,
        "switch": None,
        "switched": switched,
    }
    mapped = []

    def seen(name):
        if isinstance(value := this_thread.machine[name], Exception):
            raise value
        return value

    def empty(floats, dtype, device):
        return seen("allocation") or torch.ones(floats, dtype=dtype)

    def rendezvous(buffer, processes):
        mapped.append(buffer)
        return seen("rendezvous") or SimpleNamespace(buffer_ptrs=[1 << 40, 2 << 40, 3 << 40])

    monkeypatch.setattr(peer_memory, "host_identity", partial(seen, "host"))
    monkeypatch.setattr(peer_memory, "rendezvous_made", partial(seen, "earlier"))
    monkeypatch.setattr(peer_memory, "_rendezvous_made", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(seen("gpus")))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=seen("gpus")[gpu])
    )
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: seen("access"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(_symmetric_memory, "empty", empty)
    monkeypatch.setattr(_symmetric_memory, "rendezvous", rendezvous)

    def run(changes, group):
        this_thread.machine = machine | (changes if group.rank == 1 else {})
        gpu = torch.device("cpu", this_thread.machine["gpus"].index("abc"[group.rank]))
        processes = Processes(group.size)
        try:
            return peer_memory.connect(processes, gpu, partial(group.exchange, device=CPU))
        except peer_memory.Unreachable as cause:
            return str(cause)

    def connect_all(**changes):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(partial(run, changes), across_hosts(3))), mapped

    return connect_all


def test_gpus_of_one_host_map_each_others_zeroed_buffers(connect):
    memories, mapped = connect()
    assert [memory.addresses.tolist() for memory in memories] == [[1 << 40, 2 << 40, 3 << 40]] * 3
    assert len(mapped) == 3 and not any(buffer.any() for buffer in mapped)


@pytest.mark.parametrize(("earlier", "switches"), [(0, []), (1, [True] * 3)])
def test_ranks_leave_torchs_usual_rendezvous_only_if_one_has_met_others_before(
    connect, switched, earlier, switches
):
    memories, _ = connect(earlier=earlier)
    assert all(isinstance(memory, peer_memory.PeerMemory) for memory in memories)
    assert switched == switches


def test_a_rank_that_has_mapped_its_peers_survives_only_if_torch_can_map_new_ones(monkeypatch):
    monkeypatch.setattr(peer_memory, "_rendezvous_made", 0)
    monkeypatch.setattr(peer_memory, "_require_access", mock.Mock())
    monkeypatch.setattr(peer_memory, "_allocate", mock.Mock())
    monkeypatch.setattr(peer_memory, "_uuid", str)
    monkeypatch.setattr(_symmetric_memory, "rendezvous", lambda *_: mock.Mock(buffer_ptrs=[1]))
    monkeypatch.setattr(dist, "ProcessGroup", object)  # which has no switch
    Survivor().leave()
    assert peer_memory.connect(Processes(1), CPU, lambda value: [value])
    with pytest.raises(RuntimeError, match="cannot map a new peer's GPU memory"):
        Survivor().leave()
    monkeypatch.setattr(dist, "ProcessGroup", Processes)
    Survivor().leave()


def test_nothing_is_mapped_across_hosts_or_against_the_users_wish(connect):
    assert connect(host=("another",)) == ([None] * 3, [])
    os.environ["NCCL_P2P_DISABLE"] = "1"
    assert connect() == ([None] * 3, [])


@pytest.mark.parametrize(
    ("changes", "cause", "tried"),
    [
        ({"gpus": "b"}, "not all shown the same GPUs", 0),
        ({"access": False}, "GPU 1 has no peer access to GPU 0", 0),
        ({"allocation": RuntimeError("no driver API")}, "no driver API", 0),
        ({"earlier": 1, "switch": RuntimeError("no default backend")}, "no default backend", 0),
        ({"rendezvous": RuntimeError("cannot import\na handle")}, "cannot import", 3),
    ],
)
def test_one_ranks_failure_stops_all_at_the_same_point(connect, changes, cause, tried):
    answers, mapped = connect(**changes)
    [answer] = set(answers)
    assert cause in answer and len(mapped) == tried

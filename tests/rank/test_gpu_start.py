"""Starting on a GPU, with stand-ins for torch's allocator, its captures and NCCL."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from dist_specdec import ConfigError
from dist_specdec.parallel.group import form_groups
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.rank import fitting, loading
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.tools.gpu_check.models import Gemma

MIB, GIB, GPU = 2**20, 2**30, torch.device("cuda", 0)


@dataclass(eq=False)
class Block:
    size: int
    free: bool = True


class CachingAllocator(TorchDispatchMode):
    """Like CUDA's for large tensors: it splits the best free block, and returns whole segments."""

    def __init__(self):
        super().__init__()
        self.segments, self.seen = [], weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta:
            storage = result.untyped_storage()
            if storage.nbytes() > 10 * MIB and storage not in self.seen:
                self.seen.add(storage)
                weakref.finalize(storage, self.release, *self.take(storage.nbytes()))
        return result

    def take(self, size):
        fits = [(s, b) for s in self.segments for b in s if b.free and b.size >= size]
        if not fits:
            self.segments.append([Block(size)])
            fits = [(self.segments[-1], self.segments[-1][0])]
        segment, block = min(fits, key=lambda pair: pair[1].size)
        segment.insert(segment.index(block) + 1, Block(block.size - size))
        block.size, block.free = size, False
        return segment, block

    def release(self, segment, block):
        block.free = True
        for index in reversed(range(1, len(segment))):
            if segment[index - 1].free and segment[index].free:
                segment[index - 1].size += segment.pop(index).size

    def empty_cache(self):
        self.segments = [s for s in self.segments if not all(block.free for block in s)]


def test_loading_the_31b_strands_little_memory(monkeypatch):
    allocator, plan = CachingAllocator(), Gemma(layers=12).plan(kernels="triton", method="none")
    monkeypatch.setattr(torch.cuda, "empty_cache", allocator.empty_cache)
    with allocator:
        rank = loading.Rank(plan, 0, torch.device("meta"), None, lambda _: None)
    allocator.empty_cache()
    stranded = sum(block.size for s in allocator.segments for block in s if block.free)
    assert stranded < 0.01 * rank.info.weight_bytes


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_closed_engine_is_collected_before_memory_is_measured(monkeypatch):
    closed = weakref.ref(Cycle())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 if closed() else 2, 2))
    assert fitting.free_memory(GPU) == 2


@pytest.mark.parametrize(
    ("total", "readings", "seconds"),
    [
        (80, [79], 0),
        (80, [3, 3, 3, 79], 2),
        (80, [3, 70, 75, 79], 2),  # 70 would do, but more is on its way
        (80, [3], 60),
        (40, [3], 0),  # it could never fit
    ],
)
def test_a_rank_waits_for_a_killed_ones_memory_before_nccl_starts(
    total, readings, seconds, monkeypatch
):
    slept, told = [], []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(fitting, "time", clock)
    monkeypatch.setattr(
        fitting, "free_memory", lambda _: readings[min(len(slept), len(readings) - 1)] * GIB
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, total * GIB))
    monkeypatch.setattr(loading, "form_groups", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        loading.Rank(Gemma().plan(kv_cache_memory="8GiB"), 0, GPU, None, told.append)
    assert sum(slept) == seconds
    assert len(told) == len(slept)  # which is how a closing driver ends the wait


def test_nothing_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", mock.Mock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    collecting = []
    GraphPool(GPU).capture(lambda: collecting.append(gc.isenabled()))
    assert collecting == [False] and gc.isenabled()


def test_nccl_groups_connect_at_once_and_outwait_a_slow_load(monkeypatch):
    for name in "init_process_group", "barrier", "new_group":
        monkeypatch.setattr(dist, name, mock.Mock())
    dist.new_group.side_effect = made = [mock.Mock(dist.ProcessGroup) for _ in range(3)]
    groups = form_groups(None, 0, [range(3), range(2), range(2, 3)], GPU, timeout=5)
    assert [call.args for call in dist.barrier.call_args_list] == [(), (made[0],), (made[1],)]
    assert all(c.kwargs["timeout"] > timedelta(minutes=30) for c in dist.new_group.call_args_list)
    groups[range(2)].set_timeout(5)
    made[1].set_timeout.assert_called_once_with(timedelta(seconds=5))


@pytest.mark.parametrize("uuids", ["abc", "aba"])
def test_ranks_that_share_a_gpu_are_all_refused_before_nccl_starts(uuids, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=uuids[gpu.index])
    )
    monkeypatch.setattr(dist, "init_process_group", mock.Mock(side_effect=InterruptedError))
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        ranks = [
            pool.submit(form_groups, store, rank, [range(3)], torch.device("cuda", rank), 5)
            for rank in range(3)
        ]
    refusal = pytest.raises(ConfigError, match=r"ranks 0 and 2 are both on GPU a .* fewer ranks")
    for rank in ranks:
        with pytest.raises(InterruptedError) if uuids == "abc" else refusal:
            rank.result()


def test_the_pool_is_sized_for_what_is_free_once_the_target_has_loaded(monkeypatch):
    plan, lost = Gemma().plan(), 3 * GIB  # to the allocator's rounding
    free = [78 * GIB]

    def load_target(loader):
        free[0] -= weight_bytes(plan, 0, draft=False) + lost

    def equip(loader, runner):
        raise InterruptedError(runner.plan)

    world = SimpleNamespace(all_gather=lambda x: x[None])
    monkeypatch.setattr(loading, "form_groups", lambda *_: {range(1): world})
    monkeypatch.setattr(loading, "checked_options", lambda plan, *_: plan.options)
    monkeypatch.setattr(fitting, "free_memory", lambda _: free[0])
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device: x)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", mock.Mock())
    monkeypatch.setattr(loading.Loader, "load_target", load_target)
    monkeypatch.setattr(loading.Loader, "equip", equip)
    with pytest.raises(InterruptedError) as stopped:
        loading.Rank(plan, 0, GPU, None, lambda _: None)
    assert stopped.value.args[0].kv_pools == fitting.fit_gpus(plan, [78 * GIB - lost]).kv_pools

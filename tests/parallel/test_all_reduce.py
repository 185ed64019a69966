"""Each transport finishes a sum in the tree's order. The ranks are threads."""

import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

from dist_specdec.config.sharding import INPUTS, Split
from dist_specdec.config.summation import divide_sum, in_rank_order
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel import shared_memory
from dist_specdec.parallel.abort import Abort, Aborted
from dist_specdec.parallel.group import Group
from tests.kernels.test_kernels import make
from tests.support import skip_unless

LEAVES, LEAF = 8, 16
# The leaves in each part that each rank sends.
PARTS = {
    2: [[(0, 4)], [(4, 8)]],
    3: [[(0, 2), (2, 3)], [(3, 4), (4, 6)], [(6, 8)]],
    4: [[(0, 2)], [(2, 4)], [(4, 6)], [(6, 8)]],
    5: [[(0, 2)], [(2, 4)], [(4, 6)], [(6, 7)], [(7, 8)]],
}


def pairwise(leaves):
    return leaves[0] if len(leaves) == 1 else pairwise(leaves[0::2] + leaves[1::2])


def on_one_host(size, abort=None):
    skip_unless(shared_memory.SUPPORTED, "ranks share memory on Linux x86-64 only")
    descriptor = shared_memory.create_segment(size)
    path = f"/proc/self/fd/{descriptor}"
    mapped = [shared_memory.SharedMemory(path, rank, size, 60, abort) for rank in range(size)]
    os.close(descriptor)
    return [Group(rank, size, shared=shared) for rank, shared in enumerate(mapped)]


def across_hosts(size, abort=None):
    store, gloo = dist.HashStore(), dist.ProcessGroupGloo

    def join(rank):
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        processes, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
        processes._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
        return Group(rank, size, processes, abort=abort)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(join, range(size)))


def all_reduce(groups, backends, parts, reduction):
    """Each rank's result. The ranks take the backends in turn."""

    def run(kernels, group):
        return kernels.all_reduce(parts[group.rank], group, reduction)

    kernels = [make(backends[group.rank % len(backends)]) for group in groups]
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(run, kernels, groups))


WAYS = {
    "shared memory": (on_one_host, ["native", "haswell"]),
    "shared memory, from C and Python": (on_one_host, ["native", "torch"]),
    "gloo, from C and Python": (across_hosts, ["native", "torch"]),
}


@pytest.mark.parametrize("size", PARTS)
@pytest.mark.parametrize(("connect", "backends"), WAYS.values(), ids=WAYS)
def test_every_rank_gets_the_trees_bits(connect, backends, size):
    groups = connect(size)
    _, reduction = divide_sum(Split(INPUTS, LEAVES), LEAVES * LEAF, 0, size)
    # The last two take several turns. gloo's ranks divide them into slices, unevenly and evenly.
    for shape in (1, 67), (301, 1001), (300, 1001):
        leaves = torch.randn(LEAVES, *shape)
        parts = [torch.stack([pairwise(leaves[a:b]) for a, b in sent]) for sent in PARTS[size]]
        for total in all_reduce(groups, backends, parts, reduction):
            assert torch.equal(total, pairwise(leaves))


@pytest.mark.parametrize(("connect", "backends"), WAYS.values(), ids=WAYS)
def test_a_rank_with_no_inputs_adds_nothing(connect, backends):
    groups, (first, last) = connect(3), torch.randn(2, 1, 2, 50)
    for held in 1, 0, 0:  # the third turn reuses the first one's memory
        middle = torch.randn(held, 2, 50)
        totals = all_reduce(groups, backends, [first, middle, last], in_rank_order(3))
        assert all(torch.equal(total, (first + middle.sum(0) + last)[0]) for total in totals)


def test_without_exact_a_host_that_has_no_native_kernels_still_meets_the_others():
    kernels = make("native"), TorchKernels(torch.device("cpu"), torch.float32, exact=False)
    parts = torch.randn(2, 1, 2, 50)

    def run(group):
        return kernels[group.rank].all_reduce(parts[group.rank], group, in_rank_order(2))

    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(total, parts.sum(0)[0]) for total in pool.map(run, across_hosts(2)))


@pytest.mark.parametrize("connect", [on_one_host, across_hosts])
@pytest.mark.parametrize("flags", [(True, True, True), (True, False, True)])
def test_one_dissenter_makes_every_rank_disagree(connect, flags):
    def agree(group):
        return group.all_agree(flags[group.rank], torch.device("cpu"))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(agree, connect(3))) == [all(flags)] * 3


@pytest.mark.parametrize(("connect", "backends"), WAYS.values(), ids=WAYS)
def test_an_abort_ends_the_wait_for_a_peer_that_is_frozen(connect, backends):
    abort = Abort()
    *waiting, _frozen = connect(3, abort)
    with ThreadPoolExecutor(2) as pool:
        sums = [
            pool.submit(make(backend).all_reduce, torch.ones(1, 2, 50), group, in_rank_order(3))
            for group, backend in zip(waiting, backends * 2, strict=False)
        ]
        assert not wait(sums, 0.3).done
        abort.set()
        assert not wait(sums, 20).not_done  # their own timeouts are a minute or more
    assert all(isinstance(each.exception(), Aborted | TimeoutError) for each in sums)

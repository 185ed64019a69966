"""The all-reduce over peer memory: its sums under the interpreter, and its compiled ordering."""

import random
import re
import threading
import time
from functools import partial

import pytest
import torch

from dist_specdec.config.sharding import INPUTS, Split
from dist_specdec.config.summation import divide_sum, in_rank_order
from dist_specdec.kernels.experts import STEP
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import PeerMemory
from tests.kernels.test_triton_compiled import chip  # noqa: F401
from tests.parallel.forked_ranks import host_peer_memory, on_forks, report, run_interpreted
from tests.parallel.test_all_reduce import pairwise

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LEAVES, LEAF, CHANNELS = 16, 16, 2


def launch(kernel, grid, *arguments, **constants):
    kernel[grid](*arguments, **constants)


def member(rank, memory):
    group = Group(rank, len(memory.addresses))
    group.peer_memory = memory
    return group


def dawdle(seed):
    """Pause before some loads, so that peers write their next turn while this rank reads."""
    from triton.runtime.interpreter import interpreter_builder as builder

    chance, real = random.Random(seed), builder.create_masked_load

    def load(*arguments):
        time.sleep(0.04 * (chance.random() < 0.08))
        return real(*arguments)

    builder.create_masked_load = load


def skewed_ranks_get_the_trees_bits(size, calls):
    """The calls take one channel or both, one shot or two, and up to three turns a channel."""
    from dist_specdec.kernels.triton.peer_reduce import all_reduce

    memory, chance = host_peer_memory(size, CHANNELS), random.Random(size)
    widths = [chance.choice([1, 67, 256, 300, 1500, 4096, 9001]) for _ in range(calls)]

    def work(rank):
        sums, reduction = divide_sum(Split(INPUTS, LEAVES), LEAVES * LEAF, rank, size)
        additions = tuple(term.additions for term in sums.leaves)
        [held] = Split(INPUTS, LEAVES).spans(LEAVES * LEAF, rank, size)
        if rank % 4 == 1:
            dawdle(rank)
        for call, width in enumerate([3, 3, 3, *widths]):
            leaves = torch.randn(LEAVES, 2, width, generator=torch.manual_seed(call))
            spans = leaves[held.start // LEAF : held.stop // LEAF]
            total = all_reduce(launch, spans, additions, member(rank, memory), reduction)
            assert torch.equal(total, pairwise(leaves)), (call, width)

    on_forks(size, work)


def a_rank_with_no_spans_adds_nothing():
    from dist_specdec.kernels.triton.peer_reduce import all_reduce

    memory, (first, middle, last) = host_peer_memory(3, CHANNELS), torch.randn(3, 1, 2, 50)

    def work(rank):
        for held in 1, 0, 0:  # the third turn reuses the first one's bank
            spans = (first, middle[:held], last)[rank]
            group = member(rank, memory)
            total = all_reduce(launch, spans, (0,) * len(spans), group, in_rank_order(3))
            assert torch.equal(total, (first + middle[:held].sum(0) + last)[0])

    on_forks(3, work)


def sums_in_fixed_point_keep_all_their_bits():
    """Terms that only fp64 can add, in one shot and in two, with an fp32 message in between."""
    from dist_specdec.kernels.triton.backend import TritonKernels

    memory, kernels = host_peer_memory(3, CHANNELS), TritonKernels(CPU, torch.float32)

    def work(rank):
        group = member(rank, memory)
        for width in 50, 2500:
            small = torch.randint(1 << 20, (2, width), generator=torch.manual_seed(0)) * STEP
            sums = (small.double() + 2**20, small.double(), small.double() - 2**20)[rank]
            total = kernels.experts.total(sums, group)
            assert total.dtype == torch.float32 and torch.equal(total, 3 * small)
            assert (kernels.all_reduce(torch.ones(1, 1, 9), group, in_rank_order(3)) == 3).all()

    on_forks(3, work)


def a_wait_that_gives_up_leaves_no_number():
    from dist_specdec.kernels.triton.peer_reduce import all_reduce

    for width in 50, 9001:
        memory = host_peer_memory(3, CHANNELS)
        memory.patience = 5

        def work(rank, memory=memory, width=width):
            spans = torch.ones(1, 1, width)
            total = all_reduce(launch, spans, (0,), member(rank, memory), in_rank_order(3))
            assert total.isnan().all()

        on_forks(2, work)  # the third never comes


def a_release_ends_waits_that_have_no_limit():
    from dist_specdec.kernels.triton.peer_reduce import all_reduce

    memory = host_peer_memory(3, CHANNELS)

    def work(rank):
        memory.own = memory.mapping[rank]
        threading.Timer(0.2, memory.release, [rank, threading.Event()]).start()
        for width in 50, 9001:
            all_reduce(
                launch, torch.ones(1, 1, width), (0,), member(rank, memory), in_rank_order(3)
            )
        return "free"

    assert on_forks(2, work) == ["free", "free"]  # the third never comes


SCENARIOS = {
    "2 ranks": partial(skewed_ranks_get_the_trees_bits, 2, 24),
    "3 ranks": partial(skewed_ranks_get_the_trees_bits, 3, 10),
    "8 ranks": partial(skewed_ranks_get_the_trees_bits, 8, 8),
    "a rank with no spans": a_rank_with_no_spans_adds_nothing,
    "fixed point": sums_in_fixed_point_keep_all_their_bits,
    "a missing peer": a_wait_that_gives_up_leaves_no_number,
    "a release": a_release_ends_waits_that_have_no_limit,
}


@pytest.fixture(scope="module")
def failures():
    return run_interpreted("tests.parallel.test_peer_reduce")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_interpreted_ranks_get_the_trees_bits_or_none(failures, scenario):
    assert failures[scenario] is None, failures[scenario]


@pytest.mark.parametrize(("size", "rows", "waits"), [(8, 4, 1), (8, 272, 2), (3, 64, 2)])
def test_compiled_waits_order_all_threads_across_gpus(chip, size, rows, waits):  # noqa: F811
    from dist_specdec.kernels.triton import peer_reduce

    kernels, memory = chip(), PeerMemory(torch.empty(size, dtype=torch.int64))
    sums, reduction = divide_sum(Split(INPUTS, LEAVES), LEAVES * LEAF, 0, size)
    additions = tuple(term.additions for term in sums.leaves)
    assert peer_reduce.takes(member(0, memory), reduction.room * rows * 5376)
    for count in rows, rows + 1:
        spans = torch.empty(len(additions), count, 5376)
        peer_reduce.all_reduce(kernels._launch, spans, additions, member(0, memory), reduction)
    [asm] = kernels.built("_peer_reduce")
    assert set(re.findall(r"\b(\w+)\.(?:rn\.)?f32\b", asm["ptx"])) - {"selp"} == {"add"}
    assert set(re.findall(r"\bst\.global\S*", asm["ptx"])) == {"st.global.v4.b32"}
    assert not re.search(r"ld\.global\.nc|cp\.async|multimem", asm["ptx"])
    atomics = re.findall(r"\batom\.global\.(\w+\.\w+)", asm["ptx"])
    assert atomics == ["sys.release", "sys.acquire"] * waits
    # PTX may lay out a loop's end first, so the order is read from the IR before it.
    events = " ".join(re.findall(r"tt\.load|tt\.store|barrier|release|acquire", asm["ttgir"]))
    exchange = r"(tt\.load )+(tt\.store )+barrier release acquire barrier "
    assert re.fullmatch(rf"({exchange}){{{waits}}}(tt\.load )+tt\.store", events), events


def test_nccl_serves_a_prefill_and_a_group_without_peer_memory():
    peer_reduce = pytest.importorskip("dist_specdec.kernels.triton.peer_reduce")
    memory = PeerMemory(torch.empty(8, dtype=torch.int64, device="meta"))
    assert not peer_reduce.takes(member(0, memory), 512 * 5376)
    assert not peer_reduce.takes(Group(0, 8), 5376)


if __name__ == "__main__":
    report(SCENARIOS)

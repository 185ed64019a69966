"""The check at a start, with the Triton kernels under the interpreter and with peer memory."""

from unittest import mock

import pytest
import torch

from dist_specdec.parallel import shared_memory
from dist_specdec.parallel.group import Group
from dist_specdec.rank.self_check import (
    arithmetic,
    checked_options,
    collectives,
    fallbacks,
    replay,
    verdicts,
)
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma
from tests.parallel.forked_ranks import host_peer_memory, on_forks, report, run_interpreted
from tests.parallel.test_all_reduce import on_one_host
from tests.support import skip_unless

pytestmark = pytest.mark.slow


def start(memories, graphs):
    """For each rank: its kernels, its peer memory's patience if it has any, and its warnings."""
    from dist_specdec.kernels.triton import attention

    model = Gemma(layers=PERIOD, hidden=32, heads=8, head_dim=16, window=2, vocab=64)
    plan = model.plan(
        kernels="triton", device="cpu", tp=2, method="none", max_batch_tokens=2, graphs=graphs
    )
    groups = on_one_host(2)

    def connect(group, device):
        group.peer_memory = memories[group.rank]

    @torch.inference_mode()
    def work(rank):
        group = groups[rank]
        with (
            mock.patch.object(attention, "_MAX_PROGRAMS", 1),
            mock.patch.object(Group, "connect_peer_memory", connect),
            mock.patch.object(verdicts.log, "warning") as warn,
        ):
            options = checked_options(plan, {range(2): group}, torch.device("cpu"))
        warnings = [": ".join(call.args[1:]) for call in warn.call_args_list]
        patience = group.peer_memory and group.peer_memory.patience
        return options.kernels, options.graphs, patience, warnings

    return on_forks(2, work)


def sound_ranks_keep_their_peer_memory_and_then_wait_for_ever():
    with mock.patch.object(replay, "_REPLAYS", 1), mock.patch.object(collectives, "_BURST", 1):
        ranks = start([host_peer_memory(2, channels=1)] * 2, graphs=True)
    assert ranks == [("triton", True, 0, [])] * 2


def writes_that_never_arrive_leave_nccl_to_serve():
    passed_above = mock.patch.multiple(
        arithmetic, check_layers=mock.DEFAULT, check_sampler=mock.DEFAULT
    )
    with passed_above, mock.patch.object(fallbacks, "PATIENCE", 5):
        first, second = start([host_peer_memory(2, channels=1) for _ in range(2)], graphs=False)
    assert first[:3] == second[:3] == ("triton", False, None)
    [warning] = first[3] + second[3]
    assert "not peer memory" in warning and "never arrived" in warning


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        sound_ranks_keep_their_peer_memory_and_then_wait_for_ever,
        writes_that_never_arrive_leave_nccl_to_serve,
    )
}


@pytest.fixture(scope="module")
def failures():
    skip_unless(shared_memory.SUPPORTED, "ranks share memory on Linux x86-64 only")
    return run_interpreted("tests.rank.test_self_check_interpreted")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_interpreted(failures, scenario):
    assert failures[scenario] is None, failures[scenario]


if __name__ == "__main__":
    report(SCENARIOS)

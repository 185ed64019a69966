"""What a round asks of a GPU at gemma4-31B's shape, counted on the meta device.

That device has no values, so a read of one on the host fails unless it is the round's download.
"""

import random
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import PeerMemory
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma
from tests.rank.blank_reports import read_blank_report
from tests.support import skip_unless

pytestmark = pytest.mark.slow

META = torch.device("meta")
SAMPLINGS = {
    "greedy": {},
    "sampled": {
        "temperature": 0.8,
        "top_k": 64,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
    },
}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def is_true_view(function, args, result):
    """torch also calls `to`, `reshape` and `contiguous` views, which copy where they must."""
    if not function.is_view:
        return False
    return all(x.untyped_storage() is args[0].untyped_storage() for x in tree_leaves(result))


class Gpu(TorchDispatchMode):
    """Counts what reaches the device. A replay counts as one launch, and its graph apart."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.last_graph = None
        self._capturing = False
        self._random = random.Random(0)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        on_device = [x.is_meta for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if any(on_device) and not is_true_view(function, args, result):
            self.counts["kernels"] += function.overloadpacket.__name__ not in ALLOCATIONS
            assert all(on_device) or not self._capturing, f"a graph would freeze {function}'s input"
        return result

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(x.is_meta for x in arguments if torch.is_tensor(x)), kernel
        is_collective = kernel.fn.__module__.endswith("peer_reduce")
        self.counts["collectives" if is_collective else "kernels"] += 1

    def collective(self, *_, **__):
        self.counts["collectives"] += 1

    def download(self, words):
        """Tokens from a vocabulary of two, so that chains are accepted to every depth."""
        self.counts["kernels"] += 1
        self.counts["waits"] += 1
        return np.array([self._random.randrange(2) for _ in range(len(words))], np.int32)

    def capture(self, program):
        outside, self.counts, self._capturing = self.counts, Counter(), True
        outputs = program()
        graph, self.counts, self._capturing = self.counts, outside, False

        def replay():
            self.counts["graphs"] += 1
            self.last_graph = graph
            return outputs

        return replay


@contextmanager
def engine_on_gpu(model, tp):
    """Yields rank 0's engine, whose peers only seem to be there, and its `Gpu`."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    from dist_specdec.kernels.triton.backend import TritonKernels

    gpu, group = Gpu(), Group(0, tp, mock.Mock())
    if tp > 1:
        group.peer_memory = PeerMemory(torch.empty(tp, dtype=torch.int64, device=META))
    plan = model.plan(tp=tp, kernels="triton", max_batch=16, kv_cache_memory="12GiB")
    with (
        mock.patch.object(TritonKernels, "_launch", gpu.launch),
        mock.patch.object(GraphPool, "capture", gpu.capture),
        mock.patch("dist_specdec.rank.runner.download", gpu.download),
        mock.patch("dist_specdec.rank.runner.read_report", read_blank_report),
        mock.patch("dist_specdec.rank.loading.form_groups", return_value={range(tp): group}),
        mock.patch("dist_specdec.parallel.group._all_gather", gpu.collective),
        mock.patch("torch.distributed.all_to_all_single", gpu.collective),
    ):
        engine = InlineEngine(plan, META)
        with gpu:
            yield engine, gpu


def replayed_rounds(engine, gpu, streams, chain, rounds, **params):
    """The counts of so many rounds. The first reads the prompts' taps, and captures the graph."""
    engine.submit([13] * streams, max_tokens=1000, chain=chain, **params)
    counted = []
    for step, result, _ in engine.steps():
        counts, gpu.counts = gpu.counts, Counter()
        if all(work.start > 13 for work in step.work):
            assert [work.chain for work in step.work] == [chain] * streams
            assert not result.recording_s
            counted.append((counts, gpu.last_graph, bool(step.pages)))
        if len(counted) == rounds:
            break
    engine.use_variant(0)  # which drops the requests
    return counted


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize("drafter", ["eagle3", "assistant", "dflash"])
def test_a_round_is_one_graph_and_one_wait_with_at_most_eight_other_operations(drafter, tp):
    with engine_on_gpu(Gemma(drafter=drafter), tp) as (engine, gpu):
        for streams in 1, 16:
            for params in *SAMPLINGS.values(), {"tree": 15}:
                rounds = replayed_rounds(engine, gpu, streams, chain=3, rounds=24, **params)
                assert any(takes_pages for _, _, takes_pages in rounds)
                for counts, graph, _ in rounds:
                    assert counts["graphs"] == counts["waits"] == 1
                    assert counts["kernels"] + counts["collectives"] <= 8
                    assert graph["kernels"] > 60 and not graph["waits"]


@pytest.mark.parametrize("tp", [1, 8])
def test_a_layer_is_at_most_ten_kernels_besides_its_collectives(tp):
    graphs = []
    for layers in PERIOD, 2 * PERIOD:
        with engine_on_gpu(Gemma(layers=layers), tp) as (engine, gpu):
            graphs.append([replayed_rounds(engine, gpu, n, 3, rounds=1)[0][1] for n in (1, 16)])
    for fewer, more in zip(*graphs, strict=True):
        assert PERIOD < more["kernels"] - fewer["kernels"] <= 10 * PERIOD
        assert more["collectives"] - fewer["collectives"] == (2 * PERIOD if tp > 1 else 0)


def test_a_round_with_experts_reads_no_value_on_the_host_and_is_one_graph():
    with engine_on_gpu(Gemma(layers=PERIOD, hidden=1024, experts=32), tp=2) as (engine, gpu):
        [(counts, graph, _)] = replayed_rounds(engine, gpu, streams=3, chain=3, rounds=1)
    assert counts["graphs"] == counts["waits"] == 1
    assert counts["kernels"] + counts["collectives"] <= 8
    assert graph["kernels"] > 17 * PERIOD and not graph["waits"]


def test_a_prefill_chunk_is_one_graph():
    with engine_on_gpu(Gemma(layers=PERIOD), tp=1) as (engine, gpu):
        chunk = engine.plan.options.max_batch_tokens
        engine.submit([3 * chunk], chain=0)
        steps = engine.steps()
        next(steps)
        gpu.counts.clear()
        [work] = next(steps)[0].work
    assert work.rows == chunk
    assert gpu.counts["graphs"] == 1 and gpu.counts["kernels"] < 16 < gpu.last_graph["kernels"]

"""The padded passes that CUDA graphs replay, run here without the capture."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from dist_specdec.config.caches import BUCKETS
from dist_specdec.kernels.interface import Kernels
from dist_specdec.rank import verifier
from dist_specdec.rank.graphs import Graphs
from dist_specdec.rank.loading import Rank
from tests.builders import local, random_ids, threaded
from tests.drafters.logit_oracles import ASSISTANT, DFLASH
from tests.models.oracles import assert_reproduces
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
DRAFTS = {"eagle3": GEMMA_HEAD, "model": GEMMA, "assistant": ASSISTANT, "dflash": DFLASH}
REQUESTS = [
    {"prompt": random_ids(40, 0), "chain": 4},
    {"prompt": random_ids(7, 1), "chain": 1, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"prompt": random_ids(90, 2), "chain": 0, "temperature": 1, "top_p": 0.9, "min_p": 0.01},
    {"prompt": random_ids(33, 3), "chain": 2, "frequency_penalty": 1, "min_tokens": 9},
    {"prompt": random_ids(16, 4), "chain": 3, "temperature": 1},
]


@pytest.fixture
def padded(monkeypatch):
    """Every backend takes the padded path. Yields the sizes that passes really ran at."""
    sizes, prepare = [], Graphs._prepare

    def recorded(graphs, size, *inputs):
        sizes.append(size)
        return prepare(graphs, size, *inputs)

    monkeypatch.setattr(Kernels, "capturable", True)
    monkeypatch.setattr(Graphs, "_prepare", recorded)
    return sizes


@pytest.mark.parametrize(("kernels", "tp"), [("auto", 1), ("auto", 2), ("torch", 1)])
def test_padded_passes_give_the_expected_tokens_and_proposals(kernels, tp, padded):
    with threaded(GEMMA, draft=GEMMA_HEAD, chain=3, tp=tp, kernels=kernels) as (engine, _):
        assert_reproduces(engine, CASES[:6])
    assert len(set(padded)) > 3 and set(padded) <= set(BUCKETS)


@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_padding_and_warming_up_change_no_bit_in_bf16(draft, padded, monkeypatch):
    def run(**options):
        options |= {"dtype": "bfloat16", "max_batch_tokens": 40, "max_batch": 4}
        with local(GEMMA, draft=draft, kv_cache_memory="2MiB", **options) as engine:
            results = engine.generate_many(REQUESTS, max_tokens=30, seed=1, logprobs=5, trace=True)
        return [(result.logprobs, result.stats.accepted) for result in results]

    eager = run(graphs=False)
    assert not padded
    step = Rank.step

    def warm_up_first(rank, *arguments):  # even in the middle of requests, it touches none of them
        if len(padded) < 4:
            rank.warm_up()
        return step(rank, *arguments)

    monkeypatch.setattr(Rank, "step", warm_up_first)
    assert run() == eager
    assert {1, 4, 16, 96} <= set(padded)


def test_a_pass_always_sees_the_same_buffers():
    seen = []

    def run(x, data):
        seen.append((x.data_ptr(), data.data_ptr(), data.tolist()))
        return (2 * x,)

    graphs = Graphs(run, spare_slot=9)
    for rows in (7, 5):
        x = torch.randn(rows, 3)
        assert torch.equal(graphs(x, torch.ones(3, rows, dtype=torch.int32))[0], 2 * x)
    assert seen[0][:2] == seen[1][:2]
    assert seen[1][2] == [[1] * 5 + padding for padding in ([0, 0, 0], [0, 1, 2], [9, 9, 9])]


class _HostTensors(TorchFunctionMode):
    """Records the tensors that are made from Python values, which a capture would freeze."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.tensor or (torch.is_tensor(result) and not result.is_meta):
            self.made.append(function)
        return result


@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_a_round_reads_the_device_once_and_a_captured_pass_never(draft, monkeypatch):
    """Real steps are replayed with the Triton backend on the meta device, which has no values."""
    from dist_specdec.kernels.triton.backend import TritonKernels

    with threaded(GEMMA, draft=draft, max_batch_tokens=64) as (engine, ranks):
        engine.generate_many(REQUESTS, max_tokens=10)
    reads, passes, capture = [], [], Graphs._capture

    def watched(graphs, run, device):
        with _HostTensors() as mode:
            run()
        passes.append(mode.made)
        return capture(graphs, run, device)

    def launch(_, kernel, grid, *arguments, **constants):
        """A kernel sees bare pointers, and the interpreter would take the host's too."""
        assert all(x.is_meta and x.is_contiguous() for x in arguments if torch.is_tensor(x)), kernel

    monkeypatch.setattr(TritonKernels, "_launch", launch)
    monkeypatch.setattr(
        "dist_specdec.rank.loading.choose_kernels",
        lambda options, shape, device, dtype: TritonKernels(device, dtype, True),
    )
    monkeypatch.setattr(verifier, "download", lambda x: reads.append(x) or [0] * len(x))
    monkeypatch.setattr(Graphs, "_capture", watched)
    rank = Rank(ranks.plan, 0, torch.device("meta"), None, lambda _: None)
    for step in ranks.steps:
        reads.clear()
        rank.step(step)
        assert len(reads) == any(work.samples for work in step.work)
    assert len(passes) > 3 and not any(passes)
    with pytest.raises(NotImplementedError):  # as any other read would have
        reads[0].tolist()

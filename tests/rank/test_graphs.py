"""The padded rounds and passes that CUDA graphs replay, run here without the capture."""

from itertools import cycle

import pytest
import torch

from dist_specdec.kernels.interface import Kernels
from dist_specdec.rank.graphs import GraphPool, PassGraphs, padded_rows
from dist_specdec.rank.loading import Rank
from dist_specdec.rank.recording import CapturedRounds, padded_sequences
from tests.builders import local, threaded
from tests.models.oracles import assert_reproduces
from tests.rank.requests import DRAFTS, REQUESTS
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)


@pytest.fixture
def captured(monkeypatch):
    """Every backend takes the padded path. Yields the programs that a GPU would have captured."""
    programs = []
    monkeypatch.setattr(Kernels, "capturable", True)
    monkeypatch.setattr(GraphPool, "capture", lambda _, run: programs.append(run) or run)
    return programs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tp": 2},
        {"tp": 2, "draft_tp": 1},
        {"draft_placement": "dedicated"},
        {"kernels": "torch"},
    ],
    ids=str,
)
def test_padded_rounds_give_the_expected_tokens_and_proposals(options, captured):
    with threaded(GEMMA, draft=GEMMA_HEAD, chain=3, **options) as (engine, ranks):
        assert_reproduces(engine, CASES[:6])
    assert any(answers[0].recording_s for answers in ranks.answers)


@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_padding_and_warming_up_change_no_bit_in_bf16(draft, captured, monkeypatch):
    def run(**options):
        options |= {"dtype": "bfloat16", "max_batch_tokens": 40, "max_batch": 5}
        with local(GEMMA, draft=draft, kv_cache_memory="4MiB", **options) as engine:
            results = engine.generate_many(REQUESTS, max_tokens=30, seed=1, logprobs=5, trace=True)
        return [(result.logprobs, result.trace) for result in results]

    eager = run(graphs=False)
    assert not captured
    step, steps = Rank.step, []

    def warm_up_too(rank, *arguments):  # even in the middle of requests, it touches none of them
        steps.append(arguments)
        if len(steps) == 8:
            rank.warm_up()
        return step(rank, *arguments)

    monkeypatch.setattr(Rank, "step", warm_up_too)
    assert run() == eager
    assert len(steps) > 8 and captured


@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_after_warming_up_no_round_of_the_engines_chain_is_captured(draft, captured):
    options = {"draft": draft, "chain": 3, "max_batch": 5, "max_batch_tokens": 40}
    with threaded(GEMMA, **options) as (engine, ranks):
        ranks.ranks[0].warm_up()
        requests = [{**request, "chain": 3} for request in REQUESTS]
        engine.generate_many(requests, max_tokens=32, ignore_eos=True, seed=1)
    pairs = zip(ranks.steps, ranks.answers, strict=True)
    usual = [answers[0] for step, answers in pairs if all(w.chain == 3 for w in step.work)]
    assert len(usual) > 3 and not any(answer.recording_s for answer in usual)


class Fickle:
    """A drafter of a user's own, which proposes in every other round."""

    def __init__(self, device):
        self._counts = cycle([3, 0])

    def propose(self, requests):
        return [[7] * next(self._counts) for _ in requests]


@pytest.mark.parametrize(
    "options",
    [
        {"method": f"{__name__}:Fickle", "tp": 2, "chain": 3},
        {"draft": GEMMA_HEAD, "draft_placement": "dedicated", "boost": True, "chain": 2},
        {"draft": GEMMA_HEAD, "tp": 2, "draft_tp": 1, "boost": True, "chain": "auto"},
    ],
    ids=["external", "dedicated", "one-rank"],
)
def test_ranks_with_and_without_the_drafter_capture_in_the_same_steps(options, captured):
    requests = [{"prompt": c["prompt_ids"], "max_tokens": 20 + 9 * n} for n, c in enumerate(CASES)]
    with threaded(GEMMA, **options) as (engine, ranks):
        engine.generate_many(requests[:4], ignore_eos=True)
    captures = {tuple(bool(each.recording_s) for each in answers) for answers in ranks.answers}
    assert captures == {(False, False), (True, True)}


def test_sizes_beyond_the_most_graphs_run_uncaptured(captured, monkeypatch):
    monkeypatch.setattr(CapturedRounds, "most_recordings", 1)
    with threaded(GEMMA, draft=GEMMA_HEAD, chain=3) as (engine, ranks):
        assert_reproduces(engine, CASES[:6])
    assert sum(bool(answers[0].recording_s) for answers in ranks.answers) == 1


def test_a_pass_always_sees_the_same_buffers():
    seen = []

    def run(x, data):
        seen.append((x.data_ptr(), data.data_ptr(), data.tolist()))
        return (2 * x,)

    graphs = PassGraphs(run, GraphPool(torch.device("cpu")), spare_slot=9, most_rows=8)
    for rows in (7, 5):
        x = torch.randn(rows, 3)
        assert torch.equal(graphs(x, torch.ones(3, rows, dtype=torch.int32))[0], 2 * x)
    assert len({addresses[:2] for addresses in seen}) == 1
    assert seen[-1][2] == [[1] * 5 + [padding] * 3 for padding in (0, 0, 9)]


def test_sizes_are_few_and_padded_by_at_most_half():
    for count in range(16, 2600):
        assert count <= padded_rows(count) < 2 * count
        assert count <= padded_sequences(count, 4096) <= 1.5 * count
    assert len({padded_rows(rows + 1) for rows in range(2600)}) < 50
    assert sorted({padded_sequences(n + 1, 20) for n in range(20)}) == [
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        20,
    ]

"""The timings of `gpu-check`: at a tiny size on the CPU, and at the 31B's without any weights."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from dist_specdec.planning.memory import weight_bytes
from dist_specdec.protocol import Outcome, StepResult
from dist_specdec.tools.gpu_check import inline_engine, timing
from dist_specdec.tools.gpu_check.checks import Skipped, run_check
from dist_specdec.tools.gpu_check.models import Gemma
from tests.tools.rehearsing import tiny

CPU = torch.device("cpu")
H100 = 78 << 30


@pytest.fixture(autouse=True)
def an_h100s_memory(monkeypatch):
    monkeypatch.setattr(timing, "free_memory", lambda _: H100)
    monkeypatch.setattr(timing, "measure_ceiling", lambda *_: 3000.0)


def figures_of(model):
    findings = [run_check(check) for check in timing.cases(model, CPU)]
    assert {each.name: each.error for each in findings if each.verdict != "ok"} == {}
    return {each.name: each.figures for each in findings}


def test_the_timed_model_is_the_31b_cut_to_what_fits(monkeypatch):
    assert weight_bytes(Gemma().plan(), 0, draft=False) == pytest.approx(61.4e9, rel=0.002)
    shared = 2 * 262144 * 5376  # the embedding, which the head borrows
    assert weight_bytes(Gemma().plan(), 0, draft=True) == pytest.approx(4.47e9 - shared, rel=0.002)
    assert timing.largest_that_fits(Gemma(), H100).layers == 60
    assert 6 <= timing.largest_that_fits(Gemma(), 39 << 30).layers <= 30
    assert timing.largest_that_fits(Gemma(int4=True), 44 << 30).layers == 60
    monkeypatch.setattr(timing, "free_memory", lambda _: 8 << 30)
    with pytest.raises(Skipped, match="cannot hold 6"):
        list(timing.cases(Gemma(), CPU))


@pytest.mark.native
def test_every_drafter_is_timed(monkeypatch):
    monkeypatch.setattr(timing, "PROMPTS", {1: 20, 3: 8})
    monkeypatch.setattr(timing, "LONG_PROMPT", 64)
    monkeypatch.setattr(timing, "_TIMED", 2)
    figures = figures_of(tiny())
    assert len(figures) == 1 + 4 * 5 + 3
    assert figures["DFlash, batch 1, a tree of 31"]["drafts"] == 31
    for drafter, chain in {"no drafter": 0, "EAGLE-3": 3, "the assistant": 3, "DFlash": 7}.items():
        round_ = figures[f"{drafter}, batch 3, sampled"]
        assert round_["chain"] == chain and 0 < round_["verify_ms"] < round_["round_ms"]
        assert figures[f"{drafter}, prefill"]["prefill_ms"] > 0


def test_an_h100_runs_every_case_on_one_load_and_times_no_first_round(monkeypatch):
    """A stand-in rank rejects every draft. Its passes take 20 ms, but 9 s for each new size."""
    loads = []

    class StandIn:
        def __init__(self, plan, *_):
            loads.append([variant.draft.method for variant in plan.variants])
            self.info = SimpleNamespace(kv_cache_memory=None, kernels="triton", weight_bytes=60e9)

        def use_variant(self, index):
            self.seen = Counter()

        def step(self, step):
            size = tuple(work.rows for work in step.work)
            self.seen[size] += 1
            outcomes = [
                Outcome([0] * work.chain, [9] * (work.samples * (1 + work.chain)))
                for work in step.work
            ]
            return StepResult(outcomes, verify_s=9.0 if self.seen[size] == 1 else 0.02)

    monkeypatch.setattr(inline_engine, "Rank", StandIn)
    monkeypatch.setattr(timing, "median", max)  # so that one slow round would show
    figures = figures_of(Gemma())
    assert loads == [["eagle3", "assistant", "dflash"]]
    rounds = [each for each in figures.values() if "rounds" in each]
    assert len(rounds) == 19 and all(each["rounds"] >= 16 for each in rounds)
    assert {(each["verify_ms"], each["of_plain_read"]) for each in rounds} == {(20, 1)}

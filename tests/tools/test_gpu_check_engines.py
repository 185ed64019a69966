"""The checks of `gpu-check`, rehearsed on the CPU's kernels: sound ones pass, and faults show."""

import logging
import sys
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import Unavailable
from dist_specdec.rank.loading import Rank
from dist_specdec.tools.gpu_check import engines, exactness, parts, reference
from dist_specdec.tools.gpu_check.checks import run_check
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.isolation import Part, Place, run_part
from tests.tools.rehearsing import only, tiny

pytestmark = pytest.mark.native
CPU = torch.device("cpu")
TINY = tiny()
ENGINES = {part.name: part for part in parts.engine_parts(TINY)}
EAGLE = ENGINES["engine with EAGLE-3"]


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Runs a part's checks in this process, and gives the error of each by name."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def rehearse(part, *words):
        part = only(part, *words, "closes") if words else part
        findings = map(run_check, part.cases(Place("cpu", 0, tmp_path)))
        return {each.name: each.error for each in findings if each.name != "closes" or each.error}

    return rehearse


def after_each_step(monkeypatch, spoil):
    """Have `spoil(options, work, outcome)` change every outcome that a rank gives."""
    load, step = Rank.__init__, Rank.step

    def load_and_note(rank, plan, *others):
        load(rank, plan, *others)
        rank.noted_options = plan.options

    def step_and_spoil(rank, message):
        result = step(rank, message)
        for work, outcome in zip(message.work, result.outcomes, strict=True):
            spoil(rank.noted_options, work, outcome)
        return result

    monkeypatch.setattr(Rank, "__init__", load_and_note)
    monkeypatch.setattr(Rank, "step", step_and_spoil)


@pytest.mark.parametrize(
    ("name", "words", "count"),
    [
        ("engine with the assistant", ("drafts", "chains"), 2),
        ("engine with DFlash", ("drafts", "chains"), 2),
        ("INT4 engine that drafts for itself", ("logits", "rejected"), 2),
        ("engine with experts", ("batching",), 1),
        ("public handle", (), 4),
    ],
)
def test_a_sound_engine_passes(name, words, count, rehearse):
    assert list(rehearse(ENGINES[name], *words).values()) == [None] * count


def test_every_check_passes_on_rounds_that_are_padded_as_on_a_gpu(rehearse, monkeypatch):
    monkeypatch.setattr(Kernels, "capturable", True)
    assert list(rehearse(EAGLE).values()) == [None] * 8


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "words"),
    [("TP 2 with the drafter on one rank", ["length"]), ("TP 3", ["assistant"])],
)
def test_sound_ranks_pass_in_processes_of_their_own(name, words):
    (part,) = [part for part in parts.parallel_parts(TINY, gpus=3) if part.name == name]
    findings = run_part(only(part, "starts", *words, "leave"), "cpu")
    assert [(each.verdict, each.error) for each in findings] == [("ok", None)] * 3


def test_at_its_real_size_the_check_tells_rounding_from_a_window_that_is_one_short(monkeypatch):
    def engine(model, **options):
        return InlineEngine(model.plan(**exactness.OPTIONS, method="none", **options), CPU).run

    monkeypatch.setattr(reference, "PROMPTS", (5, 50))
    small, outputs = parts.SMALL, []

    def on_torch(requests):
        outputs[:] = outputs or engine(small, kernels="torch", graphs=False)(requests)
        return outputs

    reference.assert_logits_are_near(engine(small), on_torch, small.vocab)
    with pytest.raises(AssertionError, match="logits are off"):
        short = replace(small, window=small.window - 1)
        reference.assert_logits_are_near(engine(short), on_torch, small.vocab)


def test_a_kernel_that_is_not_row_invariant_is_caught(rehearse, monkeypatch):
    attend = NativeKernels.attend

    def by_rows(*arguments, **keywords):
        attended = attend(*arguments, **keywords)
        return attended * (1 + 1e-4 * len(attended))

    monkeypatch.setattr(NativeKernels, "attend", by_rows)
    eager = Part("eager", partial(engines.cases, TINY, graphs=False))
    errors = rehearse(eager, "batching", "length", "chains")
    assert ["changed" in error for error in errors.values()] == [True] * 3


@pytest.mark.parametrize(("role", "check"), [("target", "logits"), ("draft", "drafts")])
def test_a_matrix_that_is_wrong_in_its_file_is_caught(role, check, rehearse, monkeypatch):
    write = engines.write_checkpoints

    def write_and_spoil(*arguments):
        folders = write(*arguments)
        file = folders[role] / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        name = next(name for name in tensors if name.endswith("down_proj.weight"))
        save_file(tensors | {name: tensors[name].roll(1, 0)}, file)
        return folders

    monkeypatch.setattr(engines, "write_checkpoints", write_and_spoil)
    (error,) = rehearse(EAGLE, check).values()
    assert "logits are off" in error or "drafts are the reference's" in error


def test_a_fault_behind_many_accepted_drafts_is_caught(rehearse, monkeypatch):
    def spoil(options, work, outcome):
        if work.end - work.start == 1 and len(outcome.tokens) > 13:
            outcome.tokens[13] ^= 2  # which is never the wrong guess

    after_each_step(monkeypatch, spoil)
    (error,) = rehearse(EAGLE, "length").values()
    assert "changed the tokens" in error


def test_comparisons_in_which_few_drafts_are_accepted_do_not_pass(rehearse, monkeypatch):
    monkeypatch.setattr("dist_specdec.driver.speculation.guess.follow", lambda *_: [])
    monkeypatch.setitem(exactness.SAMPLINGS, "hot", {})
    monkeypatch.setattr(exactness, "BATCHES", {"hot": exactness.BATCHES["hot"][:2]})
    lengths, chains = rehearse(EAGLE, "length", "chains").values()
    assert "no round accepted just [1, 2," in lengths
    assert "only 0 of" in chains


def test_a_graph_that_drafts_differently_is_caught(rehearse, monkeypatch):
    def spoil(options, work, outcome):
        if options.graphs and work.chain > 1:
            outcome.drafts[-1] ^= 1

    after_each_step(monkeypatch, spoil)
    (error,) = rehearse(EAGLE, "graphs").values()
    assert "other drafts than eager" in error


def test_an_engine_that_falls_back_to_torch_fails(rehearse, monkeypatch):
    def unavailable():
        raise Unavailable("no compiler")

    monkeypatch.setattr("dist_specdec.kernels.selection.load_library", unavailable)
    (error,) = rehearse(EAGLE, "falling back").values()
    assert "no compiler" in error and "fell back to the torch kernels" in error


def test_a_warning_from_the_drivers_thread_fails_a_start_that_works(rehearse, monkeypatch):
    load = Rank.__init__

    def warn_and_load(*arguments):
        logging.getLogger("dist_specdec.rank").warning("Not using graphs")
        load(*arguments)

    monkeypatch.setattr(Rank, "__init__", warn_and_load)
    assert list(rehearse(EAGLE, "falling back").values()) == ["The engine warned: Not using graphs"]


def test_the_schema_check_is_skipped_without_llguidance(rehearse, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    errors = rehearse(ENGINES["public handle"], "schema")
    assert list(errors.values()) == ["the package llguidance is not installed"]


@pytest.mark.parametrize(
    ("reported", "waits", "error"),
    [(True, 1, None), (True, 2, "2 waits in one step"), (False, 1, "cannot be counted")],
)
def test_waits_are_counted_for_each_step(reported, waits, error, monkeypatch):
    engine = InlineEngine(TINY.plan(**exactness.OPTIONS), CPU)
    modes, step = ["default"], engine.rank.step

    class Probe:
        def item(self):
            if reported and modes[-1] == "warn":
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def step_and_wait(message):
        for _ in range(waits):
            Probe().item()
        return step(message)

    zeros = torch.zeros
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(engine.rank, "step", step_and_wait)
    monkeypatch.setattr(
        torch, "zeros", lambda *s, **k: Probe() if k == {"device": "cpu"} else zeros(*s, **k)
    )
    finding = run_check(("waits", partial(engines.assert_one_wait, engine)))
    assert finding.error is None if error is None else error in finding.error
    assert modes[-1] == "default"

"""The GPU check's own code, rehearsed on the CPU's kernels with a tiny model."""

from dataclasses import replace

import pytest
import torch

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.tools.gpu_check import engines, timing
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import Gemma
from dist_specdec.tools.gpu_check.pair import check_pair
from dist_specdec.tools.gpu_check.run import _SMALL, run_checks

CPU = torch.device("cpu")
TINY = Gemma(layers=6, hidden=64, heads=8, head_dim=16, window=40, vocab=256)


@pytest.fixture(autouse=True)
def padded_on_one_thread(monkeypatch):
    monkeypatch.setattr(Kernels, "capturable", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def test_the_engine_checks_pass_on_sound_kernels(capsys):
    assert run_checks(engines.cases(TINY, CPU)) == 0
    assert capsys.readouterr().out.count("ok  ") == 3


def test_at_its_real_size_the_check_tells_rounding_from_a_window_that_is_one_short():
    def rows(model, **options):
        return engines.first_rows(InlineEngine(model.plan(**engines.OPTIONS, **options), CPU))

    reference = rows(_SMALL, kernels="torch", graphs=False)
    engines.assert_near(rows(_SMALL), reference)
    with pytest.raises(AssertionError, match="logits are off"):
        engines.assert_near(rows(replace(_SMALL, window=_SMALL.window - 1)), reference)


@pytest.mark.parametrize(
    ("fault", "failures"),
    [(lambda y: y.roll(1, 1), ["reference"]), (lambda y: y + 1e-3 * len(y), ["graphs", "specul"])],
    ids=["wrong", "not row-invariant"],
)
@pytest.mark.native
def test_the_engine_checks_catch_a_faulty_kernel(fault, failures, monkeypatch, capsys):
    gated = NativeKernels.gated
    monkeypatch.setattr(NativeKernels, "gated", lambda *arguments: fault(gated(*arguments)))
    run_checks(engines.cases(TINY, CPU))
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert all(any(word in line for line in failed) for word in failures)


@pytest.mark.cluster
def test_the_pair_check_passes_over_gloo():
    assert run_checks([("pair", lambda: check_pair(TINY, CPU))]) == 0


def test_the_timed_model_is_the_31b_cut_to_what_fits(monkeypatch):
    assert weight_bytes(Gemma().plan(), 0, draft=False) == pytest.approx(61.4e9, rel=0.002)
    shared = 2 * 262144 * 5376  # the embedding, which the head borrows
    assert weight_bytes(Gemma().plan(), 0, draft=True) == pytest.approx(4.47e9 - shared, rel=0.002)
    layers = []
    for gib, int4 in [(78, False), (39, False), (39, True), (8, False)]:
        monkeypatch.setattr(timing, "free_memory", lambda _, gib=gib: gib << 30)
        layers.append(getattr(timing.largest_that_fits(Gemma(int4=int4), CPU), "layers", None))
    assert layers == [60, 30, 60, None]


def test_timing_reports_every_case():
    _, *rows, prefill = timing.report(TINY, CPU, prompt=20, ceiling=10)
    assert [tuple(map(int, row.split()[:2])) for row in rows] == timing._CASES
    assert all(row.endswith("%") for row in rows) and "20 tokens" in prefill

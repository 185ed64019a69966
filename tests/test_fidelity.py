"""benchmarks/fidelity.py, on a small real model and on figures that must fail."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import fidelity


def score_each_once(model, dtype, results):
    """`fidelity.score` in this process. Both degrees give the same tokens, which it reads once."""
    questions = [
        repr((each.prompt_token_ids, each.token_ids, [list(step.top) for step in each.logprobs]))
        for each in results
    ]
    distinct = dict(zip(questions, results, strict=True))
    answers = dict(zip(distinct, fidelity.score(model, dtype, [*distinct.values()]), strict=True))
    return np.stack([answers[question] for question in questions])


@pytest.mark.hub
@pytest.mark.cluster
def test_smollm2_passes_at_both_degrees(smol, embedded_ray, monkeypatch, capsys):
    monkeypatch.setattr(fidelity, "score_apart", score_each_once)
    assert fidelity.main(str(smol))
    printed = capsys.readouterr().out
    assert "TP 1: passes" in printed
    assert "TP 2: passes" in printed


@pytest.mark.parametrize(
    ("ids", "logprob", "passes"), [([7], -1.05, True), ([7], -1.2, False), ([1, 7], -1.0, False)]
)
def test_other_ids_or_a_greater_error_fail(ids, logprob, passes):
    result = SimpleNamespace(prompt_token_ids=ids, logprobs=[SimpleNamespace(top={3: logprob})])
    fp32, bf16 = np.full((1, 1, 1), -1.0), np.full((1, 1, 1), -0.9)
    assert fidelity.report(1, [result], [[7]], fp32, bf16) == passes

"""Drafters from outside the package: the docs' example, and ones that misbehave."""

import itertools
import json
import os
import re
import subprocess
import sys
import types

import pytest
import torch

from dist_specdec import ConfigError
from tests.builders import local, threaded
from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases

CASES = expected_cases(GEMMA_HEAD)
HERE = "tests.drafters.test_external"


@pytest.mark.cluster
def test_the_example_in_the_docs_runs_on_ray_and_is_lossless(tmp_path):
    page = (ROOT / "docs" / "drafter-protocol.md").read_text()
    (tmp_path / "nearest.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    method = ["--method", "nearest:Nearest", "--draft-option=taps=[-1]", "--draft-option=least=0.6"]
    (tmp_path / "prompts").write_text(
        "\n".join(json.dumps({"prompt": case["prompt_ids"]}) for case in CASES[:5])
    )
    request = ["--prompts=prompts", "--max-tokens=60", "--ignore-eos", "--chain=3"]
    command = ["generate", "--target", GEMMA, "--tp=2", *method, *request, "--compare", "--json"]
    answer = subprocess.check_output(
        [sys.executable, "-m", "dist_specdec", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": "."},
    )
    results = list(map(json.loads, answer.splitlines()))
    assert [result["compare"]["lossless"] for result in results] == [True] * 5
    assert sum(sum(result["stats"]["accepted"]) for result in results) > 3


class Recorder:
    calls = None

    def __init__(self, device, draft):
        assert (device.type, draft) == ("cpu", "anything")

    def propose(self, requests):
        for request in requests:
            request.state.setdefault("rows", []).append(request.features)
            self.calls.append((request.tokens, torch.cat(request.state["rows"])))
        return [[7] * request.count for request in requests]


@pytest.mark.parametrize("placement", ["colocated", "dedicated"])
def test_features_are_the_targets_states_with_no_gap(placement, gemma_oracle, monkeypatch):
    monkeypatch.setattr(Recorder, "calls", [])
    options = {"method": f"{HERE}:Recorder", "draft": "anything", "draft_option": {"taps": [-1, 3]}}
    options |= {"tp": 2, "draft_placement": placement, "max_batch_tokens": 16, "prefix_cache": True}
    with threaded(GEMMA, chain=2, **options) as (engine, _):
        for _ in range(2):
            engine.generate_many([case["prompt_ids"] for case in CASES[1:3]], max_tokens=5)
    assert len(Recorder.calls) > 12
    for tokens, features in Recorder.calls:
        ids = torch.tensor([tokens[:-1]])
        states = gemma_oracle(input_ids=ids, output_hidden_states=True).hidden_states
        expected = torch.cat([states[-1][0], states[3][0]], 1)
        torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)


class Unruly:
    def __init__(self, device):
        right = CASES[0]["prompt_ids"] + CASES[0]["token_ids"]
        self.answers = itertools.cycle(
            [
                lambda r: [[right[len(r.tokens)], -5, 3]],
                lambda r: [[10**30]],
                lambda r: [itertools.count(1020)],
                lambda r: [["text"]],
                lambda r: [[1.5]],
                lambda r: [],
                lambda r: None,
                lambda r: r.tokens.clear() or [torch.tensor([5, 6])],
                lambda r: 1 / 0,
            ]
        )

    def propose(self, requests):
        return next(self.answers)(requests[0])


def test_whatever_a_drafter_does_the_output_is_the_targets(caplog):
    with local(GEMMA, method=f"{HERE}:Unruly", chain=6) as engine:
        result = engine.generate(CASES[0]["prompt_ids"], max_tokens=16, trace=True)
        penalised = [engine.generate("A class", presence_penalty=1, chain=n) for n in (0, 6)]
    assert result.token_ids == CASES[0]["token_ids"]
    assert penalised[0].token_ids == penalised[1].token_ids
    proposed = [each["proposed"] for each in result.trace[:9]]
    assert proposed == [result.token_ids[1:2], [], [1020, 1021, 1022, 1023], *[[]] * 4, [5, 6], []]
    assert caplog.text.count("Unruly failed") == 1


def test_a_class_in_the_running_script_can_draft(monkeypatch):
    script = types.ModuleType("__main__")  # which has no spec, like a script's or a notebook's
    script.Unruly = Unruly
    monkeypatch.setitem(sys.modules, "__main__", script)
    with local(GEMMA, method="__main__:Unruly", chain=2) as engine:
        assert engine.generate(CASES[0]["prompt_ids"], max_tokens=4).stats.accepted[0] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "no_such_module:Drafter"}, "no such module"),
        ({"method": "a b:c"}, "module:Class"),
        ({"method": f"{HERE}:Absent"}, "could not be made.*Absent"),
        ({"method": f"{HERE}:Unruly", "draft_option": {"size": 1}}, "could not be made.*size"),
        ({"method": f"{HERE}:Unruly", "draft_option": {"taps": [13]}}, "taps run from 0 to 12"),
        ({"method": f"{HERE}:Unruly", "draft_tp": 2}, "one rank"),
    ],
)
def test_a_drafter_that_cannot_be_used_is_refused_by_name(options, words):
    with pytest.raises(ConfigError, match=words):
        local(GEMMA, **options)

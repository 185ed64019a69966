"""`dist-specdec check`, and the scoring and the test of significance behind it."""

import json
import shlex
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_specdec.client.batch import as_finished
from dist_specdec.client.starting import launch
from dist_specdec.config.request import Request, make_params, make_request
from dist_specdec.tools.check.diagnosis import compare, diagnose
from dist_specdec.tools.check.probing import PROMPTS, probe
from tests.builders import plan, random_ids, random_llama, random_qwen3, threaded, variant
from tests.drafters.random_heads import Design, RandomHead
from tests.models import oracles
from tests.support import GEMMA, GEMMA_HEAD, SMOL_HEAD

BRIEF = "--num-prompts", 8, "--max-tokens", 32, "--max-context", 0


@pytest.fixture
def check(run, monkeypatch):
    """Gives the exit code and the JSON report."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)

    def check(target, draft, *flags):
        pair = "--target", target, "--draft", draft
        ended = run("check", *pair, "--runtime", "local", "--json", *flags)
        return ended.code, json.loads(ended.out)

    return check


@pytest.mark.hub
def test_the_trained_head_passes_and_shifted_taps_are_put_right(smol, monkeypatch):
    """One text, scored once by each wiring, serves all three verdicts."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)

    def planned(options):
        return plan(smol, draft=SMOL_HEAD, draft_option=options, dtype="auto", runtime="local")

    intact = planned({}).draft.rewirings
    right, far = {"taps": [3, 20, 28]}, [{"taps": [1, 18, 26]}, {"taps": [5, 22, 30]}]
    wirings = [right, *intact.values(), *far]
    requests = [make_request(text, {"max_tokens": 48}) for text in PROMPTS[:12]]
    with ExitStack() as stack:
        first, *others = (replace(planned(each), teacher_forcing=True) for each in wirings)
        driver = launch(replace(first, alternatives=tuple(others)), stack)
        probes = probe(driver, requests, len(wirings), 3, 0, lambda _: None)

    def findings(configured, rewirings):
        runs = [probes.forced[wirings.index(each)] for each in (configured, *rewirings.values())]
        return diagnose(replace(probes, forced=runs), rewirings)

    assert len(intact) == 5 and findings(right, intact).passed
    for shifted in ({"taps": [2, 19, 27]}, {"taps": [4, 21, 29]}):
        tried = {
            name: own for name, own in planned(shifted).draft.rewirings.items() if "taps" in own
        }
        assert findings(shifted, tried).fix.options == right


def test_the_printed_fix_for_a_wrong_residual_makes_the_check_pass(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    head = variant(GEMMA_HEAD, tmp_path / "head", {"norm_before_residual": False})
    failed = cli("check", "--draft", head, *BRIEF)
    assert failed.code == 1
    for line in (
        "dialect: speculators",
        "inputs of target layers [2, 7, 10]",
        "512 of 1024 tokens, mapped by d2t",
        "target on rank 0, draft on rank 0",
    ):
        assert line in failed.out
    fix = shlex.split(failed.out.partition(" Add ")[2].partition(" and check")[0])
    assert fix == ["--draft-option", "norm_before_residual=true"]
    passed = cli("check", "--draft", head, *BRIEF, *fix)
    assert passed.code == 0 and "Passed" in passed.out


def test_a_drafter_that_is_never_right_fails(check, tmp_path):
    code, report = check(GEMMA, random_llama(tmp_path), *BRIEF)
    assert (code, report["near_nothing"], report["fix"]) == (1, True, None)


def test_a_drafter_that_fails_past_some_length_shows_it_by_context(check, tmp_path):
    """The draft is the target with a window of 128, so it is exact until the context is longer."""
    target = random_qwen3(tmp_path / "target")
    window = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 128}
    draft = variant(target, tmp_path / "draft", window)
    code, report = check(target, draft, "--raw-prompt", "--max-tokens", 64, "--max-context", 1024)
    rates = {span["first"]: span["first_accepted"] / span["rounds"] for span in report["contexts"]}
    assert rates[1] == rates[64] == 1 and rates[512] < 0.3
    assert code == 0 and report["collapses_from"] == 256
    assert "collapses from a context of 256" in report["verdict"][-1]


def test_a_sound_drafter_shows_no_collapse_on_prompts_from_a_file(check, tmp_path):
    target, prompts = random_qwen3(tmp_path / "target"), tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": random_ids(9, n)}) for n in range(2)))
    flags = "--prompts", prompts, "--max-tokens", 21, "--chain", 4, "--max-context", 600
    code, report = check(target, target, *flags)
    assert report["depths"] == [{"depth": n, "reached": 8, "accepted": 8} for n in (1, 2, 3, 4)]
    assert [span["first"] for span in report["contexts"]] == [1, 256, 512]
    assert (code, report["tokens_per_round"], report["collapses_from"]) == (0, 5, None)


@pytest.mark.parametrize("flags", [["--method", "none"], ["--chain", 0]])
def test_there_must_be_a_drafter_to_check(flags, cli):
    ended = cli("check", *flags)
    assert ended.code == 2 and "nothing to check" in ended.err


@pytest.mark.parametrize(
    "options",
    [{}, {"tp": 2}, {"tp": 2, "draft_tp": 1}, {"tp": 2, "draft_placement": "dedicated"}],
    ids=["tp1", "tp2", "draft1", "dedicated"],
)
def test_a_forced_text_is_scored_by_the_drafters_own_likelihood(options, tmp_path):
    target = random_llama(tmp_path / "target", num_hidden_layers=8)
    head = RandomHead(Design(rows=700), oracles.load(target))
    folder = head.save(tmp_path / "head", head.sizes | {"draft_vocab_size": 700}, "midlayer.")
    prompt, forced = random_ids(10), random_ids(21, seed=1)
    forced[1] = int(head.oracle(prompt + forced)(prompt + forced[:1], [0]).argmax())
    params = make_params({"max_tokens": len(forced), "chain": 3, "trace": True})
    with threaded(target, draft=folder, teacher_forcing=True, **options) as (engine, _):
        (result,) = as_finished(
            engine._driver, [(0, Request(prompt, params, forced_tokens=(*forced,)))]
        )
    assert result.token_ids == forced
    oracle, expected = head.oracle(prompt + forced), []
    for start in range(1, len(forced), 4):
        drafts = forced[start : start + 3]
        rows = oracle(prompt + forced[:start], drafts).log_softmax(-1)
        expected += [[row[t], row.argmax() == t] for row, t in zip(rows, drafts, strict=True)]
    expected = torch.tensor(expected)
    assert expected[:, 0].isinf().any() and expected[:, 1].any()
    scores = torch.tensor([score for each in result.trace for score in each["scores"]])
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-3)


def named(gains):
    """Whether a rewiring with these gains, `[prompts, positions]`, is called better."""
    base = {(*place, 0): [-9.0, 0] for place in np.ndindex(gains.shape)}
    other = {key: [-9.0 + gains[key[:2]], 0] for key in base}
    return compare([base, other], {"other": {"key": 1}})[1].better


def test_noise_and_trifles_name_no_fix_but_a_real_gain_does():
    random = np.random.default_rng(0)

    def noise():  # neighbours go together, as in text
        return random.normal(0, 0.5, (8, 4)).repeat(16, 1) + random.normal(0, 0.5, (8, 64))

    assert sum(named(noise()) for _ in range(50)) <= 2
    assert not named(np.full((8, 64), 0.001))
    assert not named(np.full((1, 16), 5.0))
    assert named(noise() + 0.5)

"""A separate model's proposals against transformers' greedy continuation."""

import itertools

import pytest
import torch

from tests.builders import EMBEDDING, dictate_chains, local, read_tensors, threaded, variant
from tests.models import oracles
from tests.models.oracles import proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
PROMPT = CASES[1]["prompt_ids"]
TRACED = {"max_tokens": 30, "ignore_eos": True, "trace": True}


@pytest.fixture(scope="module")
def cousin(tmp_path_factory):
    """gemma4-tiny with another window and RoPE: often right, often not."""
    config = {
        "text_config.sliding_window": 8,
        "text_config.rope_parameters.sliding_attention.rope_theta": 2000.0,
    }
    folder = variant(GEMMA, tmp_path_factory.mktemp("cousin") / "draft", config)
    return folder, oracles.load(folder)


def assert_proposes_like(model, result):
    ids = result.prompt_token_ids + result.token_ids
    for known, drafts in proposals(result).items():
        rows = oracles.logits(model, ids[:known] + drafts[:-1])
        assert drafts == rows[known - 1 :].argmax(-1).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_tokens": 7},
        {"kernels": "torch"},
        {"tp": 2, "draft_tp": 1},
        {"tp": 2, "draft_placement": "dedicated"},
    ],
    ids=["whole", "chunked", "torch", "draft1", "dedicated"],
)
def test_proposals_are_the_drafts_own_greedy_continuation(options, cousin):
    folder, model = cousin
    with threaded(GEMMA, draft=folder, chain=3, **options) as (engine, _):
        result = engine.generate(PROMPT, **TRACED)
    assert result.token_ids == CASES[1]["token_ids"][:30]
    assert {0, 3} < {each["accepted"] for each in result.trace}
    assert_proposes_like(model, result)


def test_proposals_are_the_same_after_a_rest_longer_than_one_step_can_make_up(cousin, monkeypatch):
    chains = itertools.chain([0] * 30, itertools.cycle([3, 3, 0, 1]))
    dictate_chains(monkeypatch, chains)
    with local(GEMMA, draft=cousin[0], max_batch_tokens=7, max_batch=1) as engine:
        assert_proposes_like(cousin[1], engine.generate(PROMPT, **TRACED | {"max_tokens": 60}))


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", "auto"), ("bfloat16", "none")])
def test_the_target_as_its_own_drafter_has_everything_accepted(dtype, quantize):
    options = {"dtype": dtype, "draft_option": {"quantize": quantize}}
    with local(GEMMA, draft=GEMMA, chain=4, **options) as engine:
        prompts = [case["prompt_ids"] for case in CASES]
        for result in engine.generate_many(prompts, max_tokens=101, ignore_eos=True):
            assert (result.stats.rounds, result.stats.accepted) == (20, [20] * 4)


@pytest.mark.parametrize("padded_role", ["draft", "target"])
def test_models_that_differ_only_in_padding_rows_run_together(padded_role, tmp_path):
    table = read_tensors(GEMMA)[EMBEDDING]
    padding = table[449:457] * 2  # outscores real tokens at times
    config, tensors = {"text_config.vocab_size": 1032}, {EMBEDDING: torch.cat([table, padding])}
    padded = variant(GEMMA, tmp_path / "padded", config, tensors)
    target, draft = (GEMMA, padded) if padded_role == "draft" else (padded, GEMMA)
    with local(target, draft=draft, chain=4) as engine:
        result = engine.generate(PROMPT, logprobs=1, **TRACED)
    oracles.assert_matches(result, oracles.load(target))
    assert max(map(max, proposals(result).values())) < 1024
    if padded_role == "draft":
        assert result.stats.alpha == [1] * 4
    else:
        assert max(result.token_ids) >= 1024

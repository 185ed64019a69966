"""The head's proposals against a cache-free loop over transformers' hidden states."""

import itertools
import logging

import pytest
import torch

from tests.builders import (
    DROP,
    dictate_chains,
    local,
    random_llama,
    read_tensors,
    threaded,
    variant,
)
from tests.models import oracles
from tests.models.oracles import EagleHead, proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
PROMPT = CASES[1]["prompt_ids"]  # 20 tokens
TAPS, LAYER = "eagle_aux_hidden_state_layer_ids", "transformer_layer_config"
TRACED = {"max_tokens": 40, "ignore_eos": True, "trace": True}


@pytest.fixture(scope="module")
def trained(gemma_oracle):
    return EagleHead(GEMMA_HEAD, gemma_oracle, [2, 7, 10])


@pytest.fixture
def check_variant(tmp_path, gemma_oracle, trained):
    """The altered head must propose what it should, and not what the trained one does."""

    def check(config=None, tensors=None, taps=(2, 7, 10)):
        head = variant(GEMMA_HEAD, tmp_path / "head", config, tensors)
        with local(GEMMA, draft=head, chain=3) as engine:
            result = engine.generate(PROMPT, **TRACED)
        assert proposals(result) == EagleHead(head, gemma_oracle, taps).expected(result)
        assert proposals(result) != trained.expected(result)

    return check


@pytest.mark.parametrize("chunk", [512, 7, 1])
def test_proposals_equal_a_run_from_scratch_however_the_prompt_is_chunked(chunk, trained):
    with local(GEMMA, draft=GEMMA_HEAD, chain=4, max_batch_tokens=chunk) as engine:
        result = engine.generate(PROMPT, **TRACED)
    assert len(result.trace) >= 10
    assert proposals(result) == trained.expected(result)


def test_a_prompt_of_one_token_is_drafted_for(gemma, trained):
    result = gemma.generate([2], **TRACED)
    assert proposals(result) == trained.expected(result)


@pytest.mark.parametrize("placement", ["colocated", "dedicated"])
def test_proposals_are_the_same_after_short_and_long_rests(placement, trained, monkeypatch):
    chains = itertools.cycle([0, 0, 0, 3, 1, 0, 5, *[0] * 70, 2, 2])
    dictate_chains(monkeypatch, chains)
    options = {"draft": GEMMA_HEAD, "draft_placement": placement, "max_batch_tokens": 7}
    with threaded(GEMMA, **options) as (engine, _):
        result = engine.generate(PROMPT, **TRACED | {"max_tokens": 100})
    assert max(proposals(result)) > 100
    assert proposals(result) == trained.expected(result)


@pytest.mark.parametrize(
    ("config", "taps"),
    [
        ({TAPS: [1, 3, 6]}, [1, 3, 6]),
        ({TAPS: DROP, "eagle_config": {TAPS: [1, 3, 6]}}, [1, 3, 6]),
        ({TAPS: None, "eagle_config": {TAPS: [1, 3, 6]}}, [1, 3, 6]),
        ({TAPS: DROP}, [2, 6, 9]),
        ({TAPS: [0, 5, 11]}, [0, 5, 11]),
    ],
    ids=["top-level", "nested", "nested-under-null", "default", "embedding"],
)
def test_aux_layer_ids_name_layer_inputs_and_are_logged(config, taps, check_variant, caplog):
    with caplog.at_level(logging.INFO, "dist_specdec"):
        check_variant(config, taps=taps)
    assert f"inputs of target layers {taps}" in caplog.text


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": DROP, "rope_theta": 50.0},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        {"rope_parameters": DROP, "rope_theta": 1e4, "rope_scaling": {"type": "yarn", "factor": 8}},
    ],
    ids=["nested", "flat", "nested-scaling", "flat-scaling"],
)
def test_the_head_uses_its_own_rope(rope, check_variant):
    check_variant({f"{LAYER}.{key}": value for key, value in rope.items()})


@pytest.mark.parametrize("flag", [False, DROP], ids=["false", "absent"])
def test_the_residual_is_the_raw_feature_without_norm_before_residual(flag, check_variant):
    check_variant({"norm_before_residual": flag})


def test_the_heads_own_embedding_is_preferred_to_the_targets(check_variant):
    table = read_tensors(GEMMA_HEAD)["embed_tokens.weight"]
    check_variant(tensors={"embed_tokens.weight": table.flip(0)})


def test_a_tie_flag_inherited_from_the_target_does_not_replace_the_heads_rows(tmp_path):
    head = variant(GEMMA_HEAD, tmp_path / "head", {f"{LAYER}.tie_word_embeddings": True})
    with local(GEMMA, draft=head, chain=3) as engine:
        oracles.assert_reproduces(engine, CASES[:2])


@pytest.mark.parametrize("own_rows", [True, False], ids=["own", "borrowed"])
def test_a_full_draft_vocabulary_needs_no_map(own_rows, check_variant):
    rows = read_tensors(GEMMA_HEAD)["lm_head.weight"]
    head = torch.cat([rows, -rows]) if own_rows else DROP
    check_variant({"draft_vocab_size": None}, {"d2t": DROP, "t2d": DROP, "lm_head.weight": head})


@pytest.mark.parametrize("tp", [1, 2])
def test_the_vocabulary_map_holds_offsets(tp, tmp_path):
    target = random_llama(tmp_path / "target", vocab_size=32, hidden_size=96)
    rows, d2t = torch.zeros(8, 96), torch.zeros(8, dtype=torch.int64)
    rows[3, 0], rows[5, 0], d2t[3] = 1, -1, 10  # draft id 3 or 5 always wins
    config = {
        TAPS: [0, 1, 2],
        "draft_vocab_size": 8,
        f"{LAYER}.vocab_size": 32,
        "speculators_config": DROP,
    }
    tensors = {"lm_head.weight": rows, "d2t": d2t, "t2d": DROP, "embed_tokens.weight": DROP}
    head = variant(GEMMA_HEAD, tmp_path / "head", config, tensors)
    with threaded(target, draft=head, chain=3, tp=tp) as (engine, _):
        result = engine.generate([1, 2, 3], **TRACED)
    assert {token for drafts in proposals(result).values() for token in drafts} == {13, 5}

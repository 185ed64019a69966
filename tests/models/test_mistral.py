"""Small random dense Mistral models against transformers."""

import pytest

from dist_specdec import CheckpointError, ConfigError
from tests.builders import DROP, plan, read_tensors, variant
from tests.models.dense_models import (
    WINDOW,
    assert_drafts_for_itself,
    assert_runs_like_transformers,
    random_multimodal_model,
    random_text_model,
)

KINDS = ["full_attention", "sliding_attention"]
GROWING = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 500.0,
    "factor": 2.0,
    "original_max_position_embeddings": 64,
    "max_position_embeddings": 256,
    "llama_4_scaling_beta": 0.4,
}
MINISTRAL_3 = {"model_type": "ministral3", "rope_parameters": GROWING}
PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
CASES = {
    "window": {},
    "no-window": {"sliding_window": None, "rope_parameters": DROP, "rope_theta": 1e6},
    "listed": {"layer_types": KINDS},
    "ministral": {"model_type": "ministral"},
    "ministral-listed": {"model_type": "ministral", "layer_types": KINDS},
    "ministral3": MINISTRAL_3,
    "ministral3-defaults": dict.fromkeys(("rope_parameters", "sliding_window"), DROP)
    | {"model_type": "ministral3"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_text_model("mistral", tmp_path_factory.mktemp("mistral"), sliding_window=WINDOW)


@pytest.mark.parametrize("case", CASES)
def test_logits_match(case, model, tmp_path):
    assert_runs_like_transformers(variant(model, tmp_path / "model", CASES[case]))


def test_it_works_with_a_drafter(model):
    assert_drafts_for_itself(model)


@pytest.mark.parametrize(
    ("text", "tied", "original_names"),
    [({"sliding_window": WINDOW}, False, True), (MINISTRAL_3, True, False)],
    ids=["mistral", "ministral3"],
)
def test_the_text_stack_of_mistral_3_matches(text, tied, original_names, tmp_path):
    built = random_multimodal_model(
        "mistral3",
        tmp_path / "built",
        text,
        original_names,
        vision_config=PIXTRAL,
        tie_word_embeddings=tied,
    )
    assert ("language_model.lm_head.weight" in read_tensors(built)) == (not tied)
    # Mistral Small 3.1 has a head of its own, and leaves out the key that would say so.
    assert_runs_like_transformers(variant(built, tmp_path / "model", {"tie_word_embeddings": DROP}))


def test_ministral_3_ends_where_its_queries_would_grow(model, tmp_path):
    folder = variant(model, tmp_path / "model", MINISTRAL_3)
    assert plan(folder).max_seq_len == 64
    with pytest.raises(ConfigError, match="supports 64 positions"):
        plan(folder, max_seq_len=65)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"model_type": "mistral3"}, "text_config"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        (MINISTRAL_3 | {"layer_types": KINDS}, "layer_types contradicts sliding_window"),
        ({"rope_parameters": GROWING}, "max_position_embeddings|llama_4_scaling_beta"),
        ({"sliding_window": [None, WINDOW]}, "sliding_window"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, words, model, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(model, tmp_path / "model", config))

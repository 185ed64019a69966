"""Small random Gemma 3 models against transformers."""

import pytest

from dist_specdec import CheckpointError
from tests.builders import DROP, plan, read_tensors, variant
from tests.models.dense_models import (
    WINDOW,
    assert_drafts_for_itself,
    assert_runs_like_transformers,
    random_multimodal_model,
    random_text_model,
)

TEXT = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 24,
    "final_logit_softcapping": 3.0,
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OLDER = {"layer_types": DROP, "rope_parameters": DROP, "sliding_window_pattern": 2}
CASES = {
    "saved": {},
    "older": OLDER | {"rope_theta": 900.0, "rope_local_base_freq": 50, "rope_scaling": LINEAR},
    "defaults": OLDER | dict.fromkeys(("query_pre_attn_scalar", "tie_word_embeddings"), DROP),
    "both-spellings": {"rope_theta": 900.0, "rope_scaling": YARN | {"truncate": False}},
    "type-is-ignored": OLDER | {"rope_scaling": {"type": "linear", "factor": 8.0}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_text_model("gemma3_text", tmp_path_factory.mktemp("gemma3"), **TEXT)


@pytest.mark.parametrize("case", CASES)
def test_logits_match(case, model, tmp_path):
    assert_runs_like_transformers(variant(model, tmp_path / "model", CASES[case]))


def test_logits_match_on_torchs_kernels_and_uneven_ranks(model):
    assert_runs_like_transformers(model, degrees=[3], kernels="torch")


def test_it_works_with_a_drafter(model):
    assert_drafts_for_itself(model)


@pytest.mark.parametrize(
    ("prefix", "tied"), [("language_model.model.", True), ("model.language_model.", False)]
)
def test_the_text_stack_of_a_multimodal_model_matches(prefix, tied, tmp_path):
    published = prefix.startswith("language_model")
    folder = random_multimodal_model(
        "gemma3", tmp_path, TEXT, published, vision_config=SIGLIP, tie_word_embeddings=tied
    )
    assert f"{prefix}norm.weight" in read_tensors(folder)
    assert_runs_like_transformers(folder)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gemma3n_text"}, "gemma3n_text"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["full_attention"]}, "lists 1 layers, not 3"),
        ({"rope_parameters": LINEAR}, "rope_parameters"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, words, model, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(model, tmp_path / "model", config))

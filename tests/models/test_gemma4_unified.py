"""Small random models in the layout of Gemma 4's 12B, against transformers."""

import pytest

from dist_specdec import CheckpointError
from tests.builders import DROP, plan, read_tensors, variant
from tests.models.dense_models import (
    PROMPT,
    WINDOW,
    assert_drafts_for_itself,
    assert_runs_like_transformers,
    generate,
    load,
    random_multimodal_model,
    random_text_model,
)
from tests.models.oracles import assert_matches

TEXT = {
    "sliding_window": WINDOW,
    "attention_k_eq_v": True,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
MEDIA = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
    "audio_config": {"audio_embed_dim": 8},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unified")
    return random_multimodal_model("gemma4_unified", folder, TEXT, **MEDIA)


def test_logits_match(model):
    assert any("vision_embedder" in name for name in read_tensors(model))
    assert_runs_like_transformers(model)


def test_logits_of_a_text_only_model_with_a_sparse_config_match(tmp_path):
    built = random_text_model("gemma4_unified_text", tmp_path / "built", **TEXT)
    sparse = dict.fromkeys(("layer_types", "rope_parameters", "per_layer_config"), DROP) | TEXT
    assert_runs_like_transformers(variant(built, tmp_path / "model", sparse))


def test_logits_with_shared_kv_and_double_wide_mlps_match(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text = TEXT | layers | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    folder = random_text_model("gemma4_unified_text", tmp_path, **text)
    assert_matches(generate(folder, PROMPT, tp=2), load(folder))


def test_it_works_with_a_drafter(model):
    assert_drafts_for_itself(model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_bidirectional_attention", "all"),
        ("num_kv_shared_layers", 1),
        ("enable_moe_block", True),
        ("is_causal", False),
    ],
)
def test_a_config_that_would_be_misread_is_refused(key, value, model, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        plan(variant(model, tmp_path / "model", {f"text_config.{key}": value}))

"""Small random Qwen2 models against transformers."""

import json

import pytest
import torch
from transformers import Qwen2Config

from dist_specdec import CheckpointError
from tests.builders import (
    DROP,
    local,
    plan,
    random_ids,
    random_qwen2,
    read_tensors,
    threaded,
    variant,
)
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches

WINDOW = {"use_sliding_window": True, "sliding_window": 20}
OLDER = {"layer_types": DROP, "rope_parameters": DROP, "head_dim": DROP, "rope_theta": 1e6}
# Qwen2.5's keys, with values at which the unused window would show.
PUBLISHED = OLDER | {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1}
PUBLISHED |= {"use_mrope": False, "rope_scaling": None}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# How transformers builds each model, and how its config.json is then edited.
CASES = {
    "untied": ({}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "layer-types": (WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
    "max-window-layers": (WINDOW | {"max_window_layers": 1}, OLDER),
    "published": ({"tie_word_embeddings": True}, PUBLISHED),
    "published-yarn": ({}, PUBLISHED | {"rope_scaling": YARN}),
    "announced-biases": ({}, {"attention_bias": True}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_qwen2(tmp_path_factory.mktemp("qwen2"))


def generate(folder, tp=1):
    with threaded(folder, tp=tp) as (engine, _):
        return engine.generate(random_ids(60), max_tokens=6, **WHOLE_ROWS)


@pytest.mark.parametrize("tp", [1, 2, 3])  # at 3, ranks get 2, 1 and 1 heads; two share a KV head
@pytest.mark.parametrize("case", CASES)
def test_logits_match(case, tp, tmp_path):
    built, edited = CASES[case]
    folder = variant(random_qwen2(tmp_path / "built", **built), tmp_path / "model", edited)
    assert_matches(generate(folder, tp), oracles.load(folder))


@pytest.mark.parametrize("projection", ["q_proj", "k_proj", "v_proj"])
def test_logits_do_not_match_without_a_bias(projection, model, tmp_path):
    zeroed = {
        name: torch.zeros_like(tensor)
        for name, tensor in read_tensors(model).items()
        if name.endswith(f"{projection}.bias")
    }
    result = generate(variant(model, tmp_path / "model", tensors=zeroed))
    reference = oracles.load(model)
    with pytest.raises(AssertionError):
        assert_matches(result, reference)


@pytest.mark.parametrize(
    "keys",
    [{}, {"use_sliding_window": True}, WINDOW | {"sliding_window": None}],
    ids=["no-window", "default-window", "null-window"],
)
def test_absent_keys_have_transformers_defaults(keys, tmp_path):
    config = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 8} | keys
    config |= {"num_hidden_layers": 30, "num_attention_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen2"}))
    shape, theirs = plan(tmp_path, load_format="random").target.shape, Qwen2Config(**config)
    assert (shape.max_positions, shape.eps, shape.tied_head) == (
        theirs.max_position_embeddings,
        theirs.rms_norm_eps,
        theirs.tie_word_embeddings,
    )
    assert [(layer.kv_heads, layer.window) for layer in shape.layers] == [
        (theirs.num_key_value_heads, theirs.sliding_window if kind == "sliding_attention" else None)
        for kind in theirs.layer_types
    ]


def test_as_its_own_draft_model_it_has_everything_accepted(tmp_path):
    folder = random_qwen2(tmp_path, **WINDOW, max_window_layers=1)
    with local(folder, draft=folder, chain=4) as engine:
        assert engine.generate(random_ids(9), max_tokens=51).stats.accepted == [10] * 4


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "qwen2_moe"}, "qwen2_moe"),
        ({"model_type": "qwen2_vl"}, "qwen2_vl"),
        ({"use_mrope": True}, "use_mrope"),
        ({"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["full_attention"]}, "lists 1 layers, not 2"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "use_sliding_window"),
        (
            {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True},
            "but sliding_window is not set",
        ),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, words, model, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(model, tmp_path / "model", config))


@pytest.mark.parametrize(("name", "tensor"), [("k_proj", DROP), ("o_proj", torch.ones(64))])
def test_a_missing_or_extra_bias_is_refused(name, tensor, model, tmp_path):
    tensors = {f"model.layers.1.self_attn.{name}.bias": tensor}
    with pytest.raises(CheckpointError, match=f"{name}.bias"):
        plan(variant(model, tmp_path / "model", {"attention_bias": True}, tensors))

"""Small random Qwen3-MoE models against transformers."""

import pytest

from dist_specdec import CheckpointError
from tests.builders import DROP, plan, read_json, read_tensors, variant
from tests.checkpoint.gptq_awq_files import write
from tests.models.dense_models import (
    WINDOW,
    assert_drafts_for_itself,
    assert_runs_like_transformers,
    generate,
    load,
    random_text_model,
)
from tests.models.oracles import assert_matches

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As on the hub: a tensor for each expert's matrix, and the count as `num_experts`."""
    folder = tmp_path_factory.mktemp("qwen3_moe")
    saved = random_text_model("qwen3_moe", folder / "saved", norm_topk_prob=True, **EXPERTS)
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in read_tensors(saved)
    return variant(saved, folder / "model", {"num_local_experts": DROP, "num_experts": 6})


@pytest.mark.native
def test_logits_match_and_have_the_same_bits_at_every_degree(model):
    first, *others = (generate(model, tp=tp) for tp in (1, 2, 3))
    assert_matches(first, load(model))
    assert all(each.logprobs == first.logprobs for each in others)


@pytest.mark.native
def test_gptq_with_a_quantized_router_and_experts_cut_inside_groups_matches(tmp_path):
    """Experts of the 235B's width, of which five ranks do not get whole groups."""
    sizes = EXPERTS | {"num_experts": 8, "moe_intermediate_size": 1536, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    source = random_text_model("qwen3_moe", tmp_path / "source", **sizes)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    packed, plain = write(source, tmp_path, settings, lambda name: name.endswith(("_proj", "gate")))
    assert plan(packed).target.tensors["layers.0.mlp.gate.weight"].quantization
    whole, sliced = (generate(packed, tp=tp) for tp in (1, 5))
    assert_matches(whole, load(plain))
    assert sliced.logprobs == whole.logprobs


def test_logits_match_with_fused_experts_dense_layers_and_a_window(tmp_path):
    layers = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    window = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
    random_text_model("qwen3_moe", tmp_path, original_names=False, **EXPERTS | layers | window)
    fused = [name for name in read_tensors(tmp_path) if name.endswith("gate_up_proj")]
    assert fused == ["model.layers.1.mlp.experts.gate_up_proj"]
    assert not read_json(tmp_path / "config.json")["norm_topk_prob"]
    assert_runs_like_transformers(tmp_path, degrees=[2])


def test_it_works_with_a_drafter(model):
    assert_drafts_for_itself(model)


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention_bias", True), ("num_experts_per_tok", 7), ("shared_expert_intermediate_size", 8)],
)
def test_a_config_that_would_be_misread_is_refused(key, value, model, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        plan(variant(model, tmp_path / "model", {key: value}))

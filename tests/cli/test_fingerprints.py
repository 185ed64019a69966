"""With random weights, a stored result's fingerprint depends on the shape and the manifest."""

import json

import pytest

from dist_specdec.cli.output_file import fingerprints
from dist_specdec.config.request import make_request
from tests.builders import plan

DECODER = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
DECODER |= {"head_dim": 2}  # RoPE's one frequency is then 1, on any platform
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 6, "v_head_dim": 4}
LATENT |= {"qk_nope_head_dim": 2, "qk_rope_head_dim": 2}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "exaone_moe": DECODER | EXPERTS,
    "glm4_moe": DECODER | EXPERTS | {"attention_bias": True, "partial_rotary_factor": 1},
    "deepseek_v32": DECODER | EXPERTS | LATENT,
    "nemotron_h": DECODER | EXPERTS | {"hybrid_override_pattern": "ME*-"},
    "gemma4_text": DECODER
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    | {"rope_parameters": {f"{k}_attention": {"rope_theta": 100} for k in ("sliding", "full")}}
    | {"global_head_dim": 2},
    "t5": {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "m2m_100": {"vocab_size": 32, "d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 20}
    | {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads")},
}
# As `--output` files of format 1 hold them.
STORED = {
    "llama": "1b86546a50dc9af3",
    "qwen3": "c5ba8fff1c1c9944",
    "exaone_moe": "ceb628448da12699",
    "glm4_moe": "5be03ca6b37551fb",
    "deepseek_v32": "ef1acb663bdf4419",
    "nemotron_h": "06cfeef182992b46",
    "gemma4_text": "a632859e36d71254",
    "t5": "ea425ead19ad82b5",
    "m2m_100": "9652f9a41185b42b",
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_stored_result_of_random_weights_can_still_be_resumed(model_type, tmp_path):
    config = CONFIGS[model_type] | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    laid = plan(tmp_path, load_format="random")
    assert fingerprints(laid, [make_request("Hi", {})]) == [STORED[model_type]]


def test_a_stored_result_of_content_parts_can_still_be_resumed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DECODER | {"model_type": "llama"}))
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34 more"}]
    request = make_request([{"role": "user", "content": parts}], {})
    assert fingerprints(plan(tmp_path, load_format="random"), [request]) == ["e1bdea115521f3fa"]

"""Mistral's own layout of a checkpoint, restated as transformers would have it."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from dist_specdec.checkpoint.quantization.checks import unsupported
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

PARAMS, WEIGHTS = "params.json", "consolidated"
MODEL_TYPE = "mistral_large_3"

_VISION = (
    "vision_encoder.",
    "vision_language_adapter.",
    "patch_merger.",
    "pre_mm_projector_norm.",
)
_WORDS = {
    "tok_embeddings": "model.embed_tokens",
    "output": "lm_head",
    "norm": "model.norm",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wq_a": "q_a_proj",
    "q_a_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "kv_a_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "gate": "mlp.gate",
    "experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
}


class _Yarn(BaseModel):
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    beta: PositiveFloat = 32
    alpha: PositiveFloat = 1
    apply_scale: bool = True


class _Experts(BaseModel):
    """The `moe` section. The aliases are Mistral's names, here and below."""

    n_routed_experts: PositiveInt = Field(alias="num_experts")
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt = Field(alias="expert_hidden_dim")
    n_shared_experts: int = Field(0, alias="num_shared_experts")
    routed_scaling_factor: PositiveFloat = Field(1.0, alias="routed_scale")
    first_k_dense_replace: int = 0
    n_group: PositiveInt = Field(1, alias="num_expert_groups")
    topk_group: PositiveInt = Field(1, alias="num_expert_groups_per_tok")
    moe_layer_freq: Literal[1] = Field(1, alias="route_every_n")


class _Params(BaseModel):
    hidden_size: PositiveInt = Field(alias="dim")
    num_hidden_layers: PositiveInt = Field(alias="n_layers")
    num_attention_heads: PositiveInt = Field(alias="n_heads")
    intermediate_size: PositiveInt = Field(alias="hidden_dim")
    rms_norm_eps: PositiveFloat = Field(alias="norm_eps")
    hidden_act: str = Field("silu", alias="activation")
    tie_word_embeddings: bool = Field(False, alias="tied_embeddings")
    max_position_embeddings: PositiveInt = 128_000
    yarn: _Yarn | None = None
    moe: _Experts | None = None
    quantization: dict[str, Any] | None = None


def config(params: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json that a params.json amounts to. Keys common to both pass through."""
    if not params.get("kv_lora_rank"):
        raise CheckpointError(
            f"config.json is missing, and {PARAMS} has no kv_lora_rank: "
            "Mistral's own layout is implemented for Mistral Large 3 only"
        )
    known = validate(_Params, params, CheckpointError, f"{PARAMS} key")
    found = {**params, **known.model_dump(), "model_type": MODEL_TYPE}
    if known.moe:
        found |= known.moe.model_dump() | {"scoring_func": "softmax"}
    if yarn := known.yarn:
        gain = {"mscale": 1, "mscale_all_dim": 1} if yarn.apply_scale else {"attention_factor": 1}
        found["rope_scaling"] = gain | {
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_max_position_embeddings,
            "beta_fast": yarn.beta,
            "beta_slow": yarn.alpha,
        }
    if known.quantization:
        found["quantization_config"] = _quantization(known.quantization)
    return found


def _quantization(given: dict[str, Any]) -> dict[str, Any]:
    if "quant_method" in given:
        return given
    if given.get("qformat_weight") != "fp8_e4m3" or given.get("qscheme_weight") == "BLOCK":
        raise unsupported(f"quantization {given!r:.120}")
    return {"quant_method": "fp8"}


def tensor_name(stored: str) -> str | None:
    """transformers' name for one of Mistral's tensors; None for the vision tower's."""
    name = stored.removeprefix("language_model.")
    if name.startswith(_VISION):
        return None
    return ".".join(_WORDS.get(word, word) for word in name.split("."))

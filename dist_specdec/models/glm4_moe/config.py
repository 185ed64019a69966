"""GLM-4.5 and its kin: Llama's attention with biases and partial RoPE, and experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from dist_specdec.config.shapes import ModelShape, Rope
from dist_specdec.config.tensors import Manifest
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.common.mtp import TRAILING_LAYERS
from dist_specdec.models.common.rope import read_rope, rope_parameters
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {  # transformers'
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}


class _Config(BaseModel):
    attention_bias: bool = False
    use_qk_norm: bool = False
    partial_rotary_factor: float = Field(gt=0, le=1)


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    raw = {**_DEFAULTS, **raw}
    rope = rope_parameters(raw, llama.DEFAULT_THETA)
    config = parse_config(_Config, {**raw, **rope})
    rope["partial_rotary_factor"] = None
    plain = dict.fromkeys(("attention_bias", "partial_rotary_factor", "rope_scaling"))
    shape = llama.read_shape({**raw, **plain, "rope_parameters": rope})

    layer = shape.layers[0]
    rotary = read_rope(
        rope, int(layer.head_dim * config.partial_rotary_factor), shape.max_positions
    )
    fixed_pairs = layer.head_dim // 2 - len(rotary.frequencies)
    if fixed_pairs and rotary.scale != 1:
        raise CheckpointError("partial RoPE with an attention factor is not implemented")
    layer = replace(
        layer,
        rope=replace(rotary, frequencies=rotary.frequencies + (0.0,) * fixed_pairs),
        head_norms=config.use_qk_norm,
        biased=config.attention_bias,
    )
    return replace(
        shape,
        architecture="glm4_moe",
        layers=(layer,) * len(shape.layers),
        experts=by_layer(raw, read_experts(raw)),
    )


def manifest(shape: ModelShape) -> Manifest:
    """Llama's, with the features of queries and keys reordered for the kernels' RoPE."""
    order = _feature_order(shape.layers[0].rope)
    reordered = [f".self_attn.{part}." for part in ("q_proj", "k_proj", "q_norm", "k_norm")]
    return {
        name: replace(spec, row_order=order) if any(part in name for part in reordered) else spec
        for name, spec in llama.manifest(shape).items()
    }


def _feature_order(rope: Rope) -> tuple[int, ...]:
    """The order in which to read a head's features.

    GLM pairs features within a head's first part, and the kernels pair its two halves. Scores are
    the same under any order that queries and keys share.
    """
    half = len(rope.frequencies)
    pairs = sum(map(bool, rope.frequencies))
    rotary, fixed = range(2 * pairs), range(2 * pairs, 2 * half)
    return (*rotary[:pairs], *fixed[: half - pairs], *rotary[pairs:], *fixed[half - pairs :])


FAMILY = Family(
    model_types=("glm4_moe",),
    read_shape=read_shape,
    manifest=manifest,
    rename=llama.rename,
    model=llama.MODEL,
    mtp=TRAILING_LAYERS,
)

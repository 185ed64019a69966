"""GLM-4.5 and its kin: Llama's attention with biases and partial RoPE, and experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from dist_specdec.checkpoint.folder import Shapes
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import section
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.common.rope import read_rope
from dist_specdec.models.llama import config as llama

NEEDS_BOS = False
GENERATION: dict[str, Any] = {}
NORMS = llama.NORMS
rename, chat_template = llama.rename, llama.chat_template
_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1}


class _Config(BaseModel):
    attention_bias: bool = False
    use_qk_norm: bool = False
    partial_rotary_factor: float = Field(0.5, gt=0, le=1)


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    raw = {**_DEFAULTS, **raw}
    rope = {"rope_theta": raw.get("rope_theta") or 10_000.0}
    rope |= section(raw, "rope_scaling") or section(raw, "rope_parameters")
    config = validate(_Config, {**raw, **rope}, CheckpointError, "config key")
    rope["partial_rotary_factor"] = None
    plain = dict.fromkeys(("attention_bias", "partial_rotary_factor", "rope_scaling"))
    shape = llama.read_shape({**raw, **plain, "rope_parameters": rope})

    layer = shape.layers[0]
    turning = read_rope(
        rope, int(layer.head_dim * config.partial_rotary_factor), shape.max_positions
    )
    still = layer.head_dim // 2 - len(turning.frequencies)
    if still and turning.scale != 1:
        raise CheckpointError("partial RoPE with an attention factor is not implemented")
    layer = replace(
        layer,
        rope=replace(turning, frequencies=turning.frequencies + (0.0,) * still),
        head_norms=config.use_qk_norm,
        biased=config.attention_bias,
    )
    return replace(
        shape,
        architecture="glm4_moe",
        layers=(layer,) * len(shape.layers),
        experts=by_layer(raw, read_experts(raw)),
    )


def tensors(shape: ModelShape) -> Shapes:
    found = llama.tensors(shape)
    for index, layer in enumerate(shape.layers):
        for name in "qkv" * layer.biased:
            module = f"layers.{index}.self_attn.{name}_proj"
            found[f"{module}.bias"] = found[f"{module}.weight"][:1]
    return found


def row_order(shape: ModelShape, name: str) -> tuple[int, ...]:
    """GLM pairs features within a head's first part, and the kernels pair its two halves.

    Scores are the same under any order that queries and keys share.
    """
    if not any(f".self_attn.{part}." in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
        return ()
    frequencies = shape.layers[0].rope.frequencies
    half, pairs = len(frequencies), sum(map(bool, frequencies))
    turning, still = range(2 * pairs), range(2 * pairs, 2 * half)
    return (*turning[:pairs], *still[: half - pairs], *turning[pairs:], *still[half - pairs :])

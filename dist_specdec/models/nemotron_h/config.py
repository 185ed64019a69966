"""Nemotron-H checkpoints: a letter of a pattern for each layer, and no RoPE."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import AttentionShape, MambaShape, Mixer, ModelShape, Rope
from dist_specdec.config.sharding import INPUTS, OUTPUTS, Split
from dist_specdec.config.tensors import Manifest, TensorSpec, vector
from dist_specdec.config.validation import unknown
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import DecoderConfig, parse_config, refuse_features
from dist_specdec.models.common.experts import read_experts
from dist_specdec.models.common.manifests import (
    attention_tensors,
    experts_tensors,
    mlp_tensors,
    outer_tensors,
)
from dist_specdec.models.common.mtp import INPUT_PARTS, MtpLayout
from dist_specdec.models.family import Family

_MIXERS: dict[str, Mixer] = {"M": "mamba", "*": "attention", "E": "mlp", "-": "mlp"}
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}
_RENAMES = (  # in this order
    (r"^(backbone|model)\.", ""),
    (r"^embeddings\.", "embed_tokens."),
    (r"^norm_f\.", "norm."),
    (r"\.mixer\.(?=[qkvo]_proj\.)", ".self_attn."),
    (r"\.mixer\.(?=(in_proj|out_proj|conv1d|norm)\.|(A_log|D|dt_bias)$)", ".mamba."),
    (r"\.mixer\.", ".mlp."),
)
# transformers writes infinity as {"__float__": "Infinity"}.
_Limit = Annotated[float, BeforeValidator(lambda v: v.get("__float__") if type(v) is dict else v)]


def _key(default: Any, older: str, newer: str) -> Any:
    return Field(default, validation_alias=AliasChoices(older, newer))


class _Config(DecoderConfig):
    num_key_value_heads: PositiveInt | None = 8
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = False
    attention_head_dim: PositiveInt | None = None
    mlp_hidden_act: Literal["relu2"] = "relu2"


class _MambaConfig(BaseModel):
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = _key(8, "mamba_n_groups", "n_groups")
    conv_kernel: PositiveInt = _key(4, "mamba_d_conv", "conv_kernel")
    use_conv_bias: bool = _key(True, "mamba_conv_bias", "use_conv_bias")
    limits: tuple[_Limit, _Limit] = _key((0, math.inf), "mamba_dt_limit", "time_step_limit")


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    refuse_features(raw, "attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias")
    refuse_features(raw, "per_layer_config", "sliding_window")
    pattern = _pattern(raw, "", None)
    config = parse_config(_Config, {**raw, "num_hidden_layers": len(pattern)})
    heads, dim = config.num_attention_heads, config.head_dim or config.attention_head_dim or 128
    layer = AttentionShape(
        heads, config.num_key_value_heads or heads, dim, Rope.none(dim), dim**-0.5
    )
    experts = read_experts(raw, gated=False) if "E" in pattern else None
    return ModelShape(
        architecture="nemotron_h",
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=(layer,) * len(pattern),
        eps=config.layer_norm_epsilon,
        activation="silu",
        max_positions=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        experts=tuple(experts if letter == "E" else None for letter in pattern),
        mixers=tuple(_MIXERS[letter] for letter in pattern),
        mamba=_mamba(raw) if "M" in pattern else None,
    )


def module_config(raw: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The config of an MTP module's layers, as a model of their own."""
    pattern = _pattern(raw, "mtp_", "*E")
    return {**raw, "layers_block_type": None, "hybrid_override_pattern": pattern}


def _pattern(raw: Mapping[str, Any], prefix: str, default: str | None) -> str:
    """A letter for each layer, from either spelling of the key that starts with `prefix`."""
    if isinstance(kinds := raw.get(f"{prefix}layers_block_type"), list) and kinds:
        if strange := [str(kind) for kind in kinds if str(kind) not in _LETTERS]:
            raise CheckpointError(unknown("layer type", strange[0], list(_LETTERS)))
        return "".join(_LETTERS[kind] for kind in kinds)
    pattern = raw.get(key := f"{prefix}hybrid_override_pattern") or default
    if not (isinstance(pattern, str) and set(pattern) <= set(_MIXERS)):
        raise CheckpointError(f"config key {key} must be letters from M*E-, not {pattern!r:.80}")
    return pattern


def _mamba(raw: Mapping[str, Any]) -> MambaShape:
    config = parse_config(_MambaConfig, raw)
    if config.mamba_num_heads % config.n_groups:
        raise CheckpointError(
            f"{config.mamba_num_heads} Mamba heads cannot form {config.n_groups} groups"
        )
    return MambaShape(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state=config.ssm_state_size,
        kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        step_limits=config.limits,
    )


def manifest(shape: ModelShape) -> Manifest:
    hidden = shape.hidden
    found = outer_tensors(shape)
    for index, layer in enumerate(shape.layers):
        name = f"layers.{index}"
        found[f"{name}.norm.weight"] = vector(hidden)
        if shape.attends(index):
            found |= attention_tensors(f"{name}.self_attn", layer, hidden, hidden)
        elif mamba := shape.mamba_at(index):
            found |= _mamba_tensors(f"{name}.mamba", hidden, mamba)
        elif experts := shape.experts_at(index):
            found |= experts_tensors(f"{name}.mlp", hidden, experts)
        else:
            found |= mlp_tensors(
                f"{name}.mlp", hidden, shape.intermediate, layer.heads, gated=False
            )
    return found


def _mamba_tensors(module: str, hidden: int, shape: MambaShape) -> Manifest:
    """A Mamba-2 mixer, split by group of heads.

    `in_proj` gives the gate, then x, B and C, which are convolved, then the time steps.
    """
    convolved = shape.inner, shape.groups * shape.state, shape.groups * shape.state
    projected = shape.inner, *convolved, shape.heads

    def by_group(*sections: int) -> Split:
        return Split(OUTPUTS, shape.groups, sections=sections)

    found = {
        "in_proj.weight": TensorSpec((sum(projected), hidden), by_group(*projected)),
        "conv1d.weight": TensorSpec(
            (shape.convolved, 1, shape.kernel), by_group(*convolved), fp32=True
        ),
        "norm.weight": TensorSpec((shape.inner,), by_group(), fp32=True),
        "out_proj.weight": TensorSpec((hidden, shape.inner), Split(INPUTS, shape.groups)),
    }
    for name in ("A_log", "D", "dt_bias"):
        found[name] = TensorSpec((shape.heads,), by_group(), fp32=True)
    if shape.conv_bias:
        found["conv1d.bias"] = TensorSpec((shape.convolved,), by_group(*convolved), fp32=True)
    return {f"{module}.{name}": spec for name, spec in found.items()}


def rename(stored: str) -> str | None:
    for pattern, replacement in _RENAMES:
        stored = re.sub(pattern, replacement, stored)
    return stored


FAMILY = Family(
    model_types=("nemotron_h",),
    read_shape=read_shape,
    manifest=manifest,
    rename=rename,
    model="dist_specdec.models.nemotron_h.model:NemotronH",
    mtp=MtpLayout(module_config, (*INPUT_PARTS, "{last}.final_layernorm"), mixer="mixer"),
)

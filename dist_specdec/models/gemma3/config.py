"""Gemma 3 checkpoints: the text stack, alone or inside the multimodal model.

Gemma 4's layer computes it. Here scores are scaled, values are not normed, no layer has a scalar,
and every norm's weight is stored less 1.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.tensors import Manifest
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common import multimodal
from dist_specdec.models.common.config import (
    ActivationName,
    DecoderConfig,
    activation,
    parse_config,
    refuse_features,
    section,
)
from dist_specdec.models.common.manifests import decoder_tensors
from dist_specdec.models.common.rope import read_rope, stretched_positions
from dist_specdec.models.family import Family
from dist_specdec.models.gemma4 import config as gemma4
from dist_specdec.models.gemma4.config import LayerType
from dist_specdec.models.gemma4.tensors import NORMS


class _Config(DecoderConfig):
    """Every key has transformers' default, since the published configs leave out most of them."""

    vocab_size: PositiveInt = 262_208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131_072
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveFloat = 256
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, dict[str, Any] | None] | None = None
    # The older spelling: the first two are for full layers, and the last for sliding ones.
    rope_theta: float = 1e6
    rope_scaling: dict[str, Any] | None = None
    rope_local_base_freq: float = 1e4

    def kinds(self) -> list[LayerType]:
        """Each layer's type."""
        count = self.num_hidden_layers
        kinds = self.layer_types or gemma4.alternating(count, self.sliding_window_pattern)
        if len(kinds) != count:
            raise CheckpointError(f"layer_types lists {len(kinds)} layers, not {count}")
        return kinds

    def rope(self, kind: LayerType) -> dict[str, Any]:
        """The RoPE keys of one type of layer, merged in transformers' order."""
        keys = (self.rope_parameters or {}).get(kind) or {"rope_type": "default"}
        if kind == "full_attention":
            keys = {"rope_theta": self.rope_theta, **keys, **(self.rope_scaling or {})}
        else:
            keys = {"rope_theta": self.rope_local_base_freq, **keys}
        return keys | {"truncate": True}  # transformers ignores it within a layer type


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    text_only = raw["model_type"] == "gemma3_text"
    text = raw if text_only else section(raw, "text_config")
    refuse_features(
        text,
        "attention_bias",
        "attn_logit_softcapping",
        "partial_rotary_factor",
        "per_layer_config",
        "use_bidirectional_attention",
    )
    config = parse_config(_Config, text)
    positions = config.max_position_embeddings
    rope = config.rope("full_attention")
    is_linear = rope.get("rope_type") == "linear"
    return ModelShape(
        architecture="gemma3",
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=tuple(_attention(config, kind) for kind in config.kinds()),
        eps=config.rms_norm_eps,
        activation=activation(config.hidden_activation),
        max_positions=positions,
        tied_head=multimodal.is_tied(raw),
        # transformers' multimodal model never caps its logits.
        soft_cap=config.final_logit_softcapping if text_only else None,
        # The published models have `linear` RoPE, and `positions` allows for it.
        stretched_positions=0 if is_linear else stretched_positions(rope, positions),
    )


def _attention(config: _Config, kind: LayerType) -> AttentionShape:
    return AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rope=read_rope(config.rope(kind), config.head_dim, config.max_position_embeddings),
        scale=config.query_pre_attn_scalar**-0.5,
        window=config.sliding_window if kind == "sliding_attention" else None,
        head_norms=True,
    )


def manifest(shape: ModelShape) -> Manifest:
    return {
        name: replace(spec, offset=1.0) if name.endswith("norm.weight") else spec
        for name, spec in decoder_tensors(shape, NORMS).items()
    }


FAMILY = Family(
    model_types=("gemma3", "gemma3_text"),
    read_shape=read_shape,
    manifest=manifest,
    rename=multimodal.rename,
    model=gemma4.MODEL,
)

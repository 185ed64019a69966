"""Reading Llama checkpoints. Most other families build on these functions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveInt

from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.tensors import Manifest
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import (
    ActivationName,
    DecoderConfig,
    activation,
    parse_config,
    refuse_features,
)
from dist_specdec.models.common.manifests import decoder_tensors
from dist_specdec.models.common.rope import read_rope, rope_parameters, stretched_positions
from dist_specdec.models.family import Family

MODEL = "dist_specdec.models.llama.model:Llama"
NORMS = ("input_layernorm", "post_attention_layernorm")
DEFAULT_THETA = 10_000.0  # what configs without `rope_theta` meant
_DEFAULTS = {"max_position_embeddings": 2048}  # transformers'


class _Config(DecoderConfig):
    hidden_act: ActivationName = "silu"
    tie_word_embeddings: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None

    def windows(self) -> list[int | None]:
        """Each layer's sliding window, or None."""
        kinds = self.layer_types or ["full_attention"] * self.num_hidden_layers
        if len(kinds) != self.num_hidden_layers:
            raise CheckpointError(
                f"layer_types lists {len(kinds)} layers, not {self.num_hidden_layers}"
            )
        if "sliding_attention" in kinds and not self.sliding_window:
            raise CheckpointError("layer_types has sliding layers, but sliding_window is not set")
        return [self.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    refuse_features(raw, "sliding_window")  # transformers' Llama ignores it, and others do not
    return read_layers({**_DEFAULTS, **raw}, DEFAULT_THETA)


def read_layers(raw: Mapping[str, Any], default_theta: float | None = None) -> ModelShape:
    """The shape of Llama's layers as other families and draft heads use them: some may slide."""
    refuse_features(raw, "attention_bias", "mlp_bias", "per_layer_config", "rope_interleaved")
    config = parse_config(_Config, raw)
    heads = config.num_attention_heads
    head_dim = config.head_dim or config.hidden_size // heads
    rope = rope_parameters(raw, default_theta)
    layer = AttentionShape(
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=head_dim,
        rope=read_rope(rope, head_dim, config.max_position_embeddings),
        scale=head_dim**-0.5,
    )
    return ModelShape(
        architecture="llama",
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=tuple(replace(layer, window=window) for window in config.windows()),
        eps=config.rms_norm_eps,
        activation=activation(config.hidden_act),
        max_positions=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        stretched_positions=stretched_positions(rope, config.max_position_embeddings),
    )


def manifest(shape: ModelShape) -> Manifest:
    return decoder_tensors(shape, NORMS)


def rename(stored: str) -> str | None:
    return None if stored.endswith("rotary_emb.inv_freq") else stored.removeprefix("model.")


FAMILY = Family(
    model_types=("llama",),
    read_shape=read_shape,
    manifest=manifest,
    rename=rename,
    model=MODEL,
)

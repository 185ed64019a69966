"""Llama checkpoints."""

from collections.abc import Mapping
from typing import Any

from dist_specdec.checkpoint.config import (
    ActivationName,
    DecoderConfig,
    activation,
    decoder_tensors,
    refuse_features,
)
from dist_specdec.checkpoint.files import Shapes
from dist_specdec.checkpoint.rope import read_rope
from dist_specdec.errors import CheckpointError
from dist_specdec.spec.shapes import AttentionShape, ModelShape
from dist_specdec.spec.validation import validate

NEEDS_BOS = False
GENERATION: dict[str, Any] = {}
NORMS = ("input_layernorm", "post_attention_layernorm")


class _Config(DecoderConfig):
    hidden_act: ActivationName = "silu"
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    layer_types: list[str] | None = None


def read_shape(raw: Mapping[str, Any], default_theta: float | None = 10_000.0) -> ModelShape:
    """`default_theta` is what Llama configs from before the `rope_theta` key meant."""
    refuse_features(raw, "attention_bias", "mlp_bias", "rope_interleaved", "sliding_window")
    config = validate(_Config, raw, CheckpointError, "config key")
    if set(config.layer_types or ()) - {"full_attention"}:
        refuse_features(raw, "layer_types")
    heads = config.num_attention_heads
    head_dim = config.head_dim or config.hidden_size // heads
    rope = {
        "rope_theta": raw.get("rope_theta") or default_theta,
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **(config.rope_scaling or config.rope_parameters or {}),
    }
    if original := raw.get("original_max_position_embeddings"):  # wins, as in transformers
        rope["original_max_position_embeddings"] = original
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
        layers=(layer,) * config.num_hidden_layers,
        eps=config.rms_norm_eps,
        activation=activation(config.hidden_act),
        max_positions=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
    )


def tensors(shape: ModelShape) -> Shapes:
    return decoder_tensors(shape, NORMS)


def chat_template(stop_ids: frozenset[int]) -> str | None:
    """Llama models have no format in common."""
    return None


def rename(stored: str) -> str | None:
    return None if stored.endswith("rotary_emb.inv_freq") else stored.removeprefix("model.")

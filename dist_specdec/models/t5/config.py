"""T5 checkpoints: the original, v1.1 and Flan."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import AttentionShape, EncoderShape, ModelShape, Rope
from dist_specdec.models.common.config import parse_config, refuse_features
from dist_specdec.models.encoder_decoder import config as encoder_decoder
from dist_specdec.models.family import Family

_BLOCK = re.compile(r"(encoder|decoder)\.block\.(\d+)\.layer\.([012])\.(.+)\.weight")
_MLP = {"wi": "up_proj", "wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}
_OUTSIDE = {
    "shared.weight": "embed_tokens.weight",
    "encoder.embed_tokens.weight": "embed_tokens.weight",
    "decoder.embed_tokens.weight": "embed_tokens.weight",
    "encoder.final_layer_norm.weight": "encoder.norm.weight",
    "decoder.final_layer_norm.weight": "norm.weight",
}


class _Config(BaseModel):
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_kv: int = Field(gt=0, multiple_of=2)
    d_ff: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt | None = None
    num_heads: PositiveInt
    n_positions: PositiveInt = 512
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: PositiveFloat = 1e-6
    feed_forward_proj: Literal["relu", "gated-gelu"] = "relu"
    dense_act_fn: str | None = None  # transformers derives it, but obeys one that differs
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None  # transformers 5 writes it, and always says "tied"
    decoder_start_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt = 1
    pad_token_id: NonNegativeInt = 0


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    refuse_features(raw, "quantization_config")
    config = parse_config(_Config, raw)
    gated = config.feed_forward_proj == "gated-gelu"
    if config.dense_act_fn not in (None, "gelu_new" if gated else "relu"):
        refuse_features(raw, "dense_act_fn")
    heads = config.num_heads
    start = config.decoder_start_token_id
    layer = AttentionShape(heads, heads, config.d_kv, Rope.none(config.d_kv), scale=1.0)
    scaled = config.scale_decoder_outputs
    if scaled is None:
        scaled = config.tie_word_embeddings
    return ModelShape(
        architecture="t5",
        vocab=config.vocab_size,
        hidden=config.d_model,
        intermediate=config.d_ff,
        layers=(layer,) * (config.num_decoder_layers or config.num_layers),
        eps=config.layer_norm_epsilon,
        activation="gelu_tanh",
        max_positions=config.n_positions,
        tied_head=config.tie_word_embeddings,
        encoder=EncoderShape(
            layers=config.num_layers,
            intermediate=config.d_ff,
            start=config.pad_token_id if start is None else start,
            end=config.eos_token_id,
            pad=config.pad_token_id,
            gated=gated,
            head_scale=config.d_model**-0.5 if scaled else 1.0,
            buckets=config.relative_attention_num_buckets,
            max_distance=config.relative_attention_max_distance,
        ),
    )


def rename(stored: str) -> str | None:
    if not (match := _BLOCK.fullmatch(stored)):
        return _OUTSIDE.get(stored, stored)
    stack, index, part, module = match.groups()
    encodes = stack == "encoder"
    block = f"encoder.{index}" if encodes else f"layers.{index}"
    match module.split("."):
        case ["layer_norm"]:
            kinds = ("attn", "mlp", "") if encodes else ("attn", "cross", "mlp")
            return f"{block}.{kinds[int(part)]}_norm.weight"
        case ["SelfAttention", "relative_attention_bias"] if index == "0":
            return "encoder.distances.weight" if encodes else "distances.weight"
        case ["EncDecAttention", "relative_attention_bias"]:  # in early files, and never used
            return None
        case ["SelfAttention", projection]:
            return f"{block}.{'attn' if encodes else 'self_attn'}.{projection}_proj.weight"
        case ["EncDecAttention", projection]:
            return f"{encoder_decoder.cross_name(index, projection)}.weight"
        case ["DenseReluDense", projection] if projection in _MLP:
            return f"{block}.mlp.{_MLP[projection]}.weight"
    return stored


FAMILY = Family(
    model_types=("t5",),
    read_shape=read_shape,
    manifest=encoder_decoder.manifest,
    rename=rename,
    model=encoder_decoder.MODEL,
    generation_config={"eos_token_id": 1},
)

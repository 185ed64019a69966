"""M2M-100 and NLLB checkpoints."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from dist_specdec.config.shapes import AttentionShape, EncoderShape, ModelShape, Rope
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features
from dist_specdec.models.encoder_decoder import config as encoder_decoder
from dist_specdec.models.family import Family

_BLOCK = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.(.+)")
_INSIDE = {
    "self_attn_layer_norm": "attn_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "mlp_norm",
    "fc1": "mlp.up_proj",
    "fc2": "mlp.down_proj",
}
_OUTSIDE = {
    "shared": "embed_tokens",
    "encoder.embed_tokens": "embed_tokens",
    "decoder.embed_tokens": "embed_tokens",
    "encoder.layer_norm": "encoder.norm",
    "decoder.layer_norm": "norm",
}


class _Config(BaseModel):
    vocab_size: PositiveInt
    d_model: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_ffn_dim: PositiveInt
    max_position_embeddings: PositiveInt = 1024
    activation_function: Literal["relu"] = "relu"
    scale_embedding: bool = True
    tie_word_embeddings: Literal[True] = True
    decoder_start_token_id: NonNegativeInt = 2
    eos_token_id: NonNegativeInt = 2
    pad_token_id: NonNegativeInt = 1


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    refuse_features(raw, "quantization_config")
    config = parse_config(_Config, raw)
    heads = config.decoder_attention_heads
    if config.encoder_attention_heads != heads:
        raise CheckpointError("an encoder with other heads than its decoder's is not implemented")
    if config.d_model % (2 * heads):
        raise CheckpointError(f"d_model {config.d_model} is not {heads} heads of an even size")
    dim = config.d_model // heads
    layer = AttentionShape(heads, heads, dim, Rope.none(dim), dim**-0.5, biased=True)
    return ModelShape(
        architecture="m2m_100",
        vocab=config.vocab_size,
        hidden=config.d_model,
        intermediate=config.decoder_ffn_dim,
        layers=(layer,) * config.decoder_layers,
        eps=1e-5,
        activation="silu",  # of gated MLPs, and it has none
        max_positions=config.max_position_embeddings,
        tied_head=True,
        encoder=EncoderShape(
            layers=config.encoder_layers,
            intermediate=config.encoder_ffn_dim,
            start=config.decoder_start_token_id,
            end=config.eos_token_id,
            pad=config.pad_token_id,
            biased=True,
            embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        ),
    )


def rename(stored: str) -> str | None:
    module, _, kind = stored.removeprefix("model.").rpartition(".")
    if module.endswith("embed_positions"):  # a fixed table
        return None
    if not (match := _BLOCK.fullmatch(module)):
        return f"{_OUTSIDE.get(module, module)}.{kind}"
    stack, index, part = match.groups()
    part = _INSIDE.get(part, part).replace("out_proj", "o_proj")
    if part.startswith("encoder_attn."):
        return f"{encoder_decoder.cross_name(index, part.partition('.')[2][0])}.{kind}"
    if stack == "encoder":
        return f"encoder.{index}.{part.removeprefix('self_')}.{kind}"
    return f"layers.{index}.{part}.{kind}"


FAMILY = Family(
    model_types=("m2m_100",),
    read_shape=read_shape,
    manifest=encoder_decoder.manifest,
    rename=rename,
    model=encoder_decoder.MODEL,
    generation_config={"eos_token_id": 2},
)

"""Mistral's dense models in transformers' layout: Llama's layers, which may slide.

They are Mistral, Ministral and Ministral 3, alone or as the text stack of the multimodal Mistral 3.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveInt

from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common import multimodal
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.common.rope import rope_parameters
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {  # transformers'
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_MINISTRAL_3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL_3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _Multimodal(BaseModel):
    text_config: dict[str, Any]


class _TextStack(BaseModel):
    model_type: Literal["mistral", "ministral", "ministral3"] = "mistral"


class _Windows(BaseModel):
    num_hidden_layers: PositiveInt
    sliding_window: PositiveInt | None
    layer_types: list[str] | None = None


class _Growth(BaseModel):
    llama_4_scaling_beta: NonNegativeFloat
    original_max_position_embeddings: PositiveInt


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    model_type = raw["model_type"]
    if model_type == "mistral3":
        text = parse_config(_Multimodal, raw).text_config
        shape = _read_text_stack(text, parse_config(_TextStack, text).model_type)
        return replace(shape, tied_head=multimodal.is_tied(raw))
    if model_type == "mistral" and "layer_types" in raw:  # as transformers' AutoConfig decides
        model_type = "ministral"
    return _read_text_stack(raw, model_type)


def _read_text_stack(raw: Mapping[str, Any], model_type: str) -> ModelShape:
    raw = {**(_MINISTRAL_3_DEFAULTS if model_type == "ministral3" else _DEFAULTS), **raw}
    config = parse_config(_Windows, raw)
    kind = "sliding_attention" if config.sliding_window else "full_attention"
    alike = [kind] * config.num_hidden_layers
    raw["layer_types"] = config.layer_types or alike
    if raw["layer_types"] != alike and model_type != "ministral":
        raise CheckpointError(
            f"layer_types contradicts sliding_window, which holds for all layers of a {model_type}"
        )
    if model_type == "ministral3":
        shape = _read_ministral_3(raw)
    else:
        shape = llama.read_layers(raw, llama.DEFAULT_THETA)
    return replace(shape, architecture="mistral")


def _read_ministral_3(raw: Mapping[str, Any]) -> ModelShape:
    """Its queries grow after the original length. That is not implemented, so it ends there."""
    newer = raw.get("rope_parameters") or _MINISTRAL_3_ROPE
    rope = rope_parameters({**raw, "rope_parameters": newer}, llama.DEFAULT_THETA)
    growth = parse_config(_Growth, rope)
    del rope["llama_4_scaling_beta"]
    rope.pop("max_position_embeddings", None)  # a copy that transformers writes and never reads
    shape = llama.read_layers({**raw, "rope_parameters": rope, "rope_scaling": None})
    if not growth.llama_4_scaling_beta:
        return shape
    positions = min(shape.max_positions, growth.original_max_position_embeddings)
    return replace(shape, max_positions=positions, stretched_positions=0)


def rename(stored: str) -> str | None:
    name = llama.rename(stored)
    return name and multimodal.rename(name)


FAMILY = Family(
    model_types=("mistral", "ministral", "ministral3", "mistral3"),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=rename,
    model=llama.MODEL,
)

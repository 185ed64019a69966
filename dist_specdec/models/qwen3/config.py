"""Dense Qwen3 checkpoints: Llama's layers, with normed query and key heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32_768}  # transformers'


class _Config(BaseModel):
    """The keys that Llama lacks, or whose defaults differ from its."""

    num_hidden_layers: PositiveInt
    head_dim: PositiveInt | None = 128
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28  # despite its name, the first layer with a window


def read_model(raw: Mapping[str, Any]) -> ModelShape:
    """The shape of a whole language model, with transformers' defaults."""
    return read_shape({**_DEFAULTS, **raw})


def read_shape(
    raw: Mapping[str, Any], default_theta: float | None = llama.DEFAULT_THETA
) -> ModelShape:
    """The shape of Qwen3's layers as draft heads use them too: `layer_types` has the last word."""
    config = parse_config(_Config, raw)
    slides = config.use_sliding_window and config.sliding_window
    config.layer_types = config.layer_types or [
        "sliding_attention" if slides and index >= config.max_window_layers else "full_attention"
        for index in range(config.num_hidden_layers)
    ]
    shape = llama.read_layers({**raw, **config.model_dump()}, default_theta)
    layers = tuple(replace(layer, head_norms=True) for layer in shape.layers)
    return replace(shape, architecture="qwen3", layers=layers)


FAMILY = Family(
    model_types=("qwen3",),
    read_shape=read_model,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
)

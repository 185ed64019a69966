"""Dense Qwen2 and Qwen2.5 checkpoints: Llama's layers, with biased queries, keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama
from dist_specdec.models.qwen3 import config as qwen3


class _Config(BaseModel):
    """The keys that need checking here, or whose defaults Qwen3's reader would get wrong."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    is_causal: Literal[True] = True  # otherwise transformers attends in both directions


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    # transformers ignores both, but a checkpoint that sets one was made for other positions.
    refuse_features(raw, "use_mrope", "dual_chunk_attention_config")
    config = parse_config(_Config, raw)
    # Qwen3 declares windows with the same keys and defaults. No key turns the biases on or off.
    shape = qwen3.read_shape({**raw, **config.model_dump(), "attention_bias": False})
    if not config.use_sliding_window and any(layer.window for layer in shape.layers):
        raise CheckpointError("layer_types has sliding layers, but use_sliding_window is not set")
    layers = tuple(replace(layer, biased=True, head_norms=False) for layer in shape.layers)
    return replace(shape, architecture="qwen2", layers=layers)


FAMILY = Family(
    model_types=("qwen2",),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
)

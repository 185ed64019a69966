"""Dense Qwen2 and Qwen2.5 checkpoints: Llama's layers, with biased queries, keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.config import refuse_disabled_windows, refuse_features
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama
from dist_specdec.models.qwen3 import config as qwen3


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    # transformers ignores both, but a checkpoint that sets one was made for other positions.
    refuse_features(raw, "use_mrope", "dual_chunk_attention_config")
    refuse_disabled_windows(raw)
    # Qwen3 declares windows with the same keys and defaults. No key turns the biases on or off.
    shape = qwen3.read_model({"head_dim": None, **raw, "attention_bias": False})
    layers = tuple(replace(layer, biased=True, head_norms=False) for layer in shape.layers)
    return replace(shape, architecture="qwen2", layers=layers)


FAMILY = Family(
    model_types=("qwen2",),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
)

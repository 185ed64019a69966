"""Mistral Large 3's text stack: DeepSeek-V3's layers, with a plain softmax router."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.mistral_layout import MODEL_TYPE
from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.deepseek import config as deepseek
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    experts = by_layer(raw, read_experts(raw, biased=False)) if raw.get("moe") else ()
    return replace(deepseek.read_layers(raw), architecture=MODEL_TYPE, experts=experts)


FAMILY = Family(
    model_types=(MODEL_TYPE,),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
    needs_bos=True,
    generation_config={"bos_token_id": 1, "eos_token_id": 2},
)

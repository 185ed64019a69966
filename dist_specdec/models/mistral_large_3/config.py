"""Mistral Large 3's text stack: DeepSeek-V3's layers, with a plain softmax router."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.mistral_layout import MODEL_TYPE
from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.deepseek import config as deepseek
from dist_specdec.models.llama import config as llama

NEEDS_BOS = True
GENERATION: dict[str, Any] = {"bos_token_id": 1, "eos_token_id": 2}
NORMS = llama.NORMS
tensors, rename, chat_template = llama.tensors, llama.rename, llama.chat_template


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    experts = by_layer(raw, read_experts(raw, biased=False)) if raw.get("moe") else ()
    return replace(deepseek.read_layers(raw), architecture=MODEL_TYPE, experts=experts)

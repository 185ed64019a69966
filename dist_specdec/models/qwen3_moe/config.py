"""Qwen3-MoE checkpoints: Qwen3's attention, and experts that a plain softmax chooses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from dist_specdec.config.shapes import ExpertsShape, ModelShape
from dist_specdec.models.common.config import parse_config, refuse_features
from dist_specdec.models.common.experts import read_experts
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama
from dist_specdec.models.qwen3 import config as qwen3

_DEFAULTS = {  # transformers'
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "head_dim": None,
    "max_position_embeddings": 32_768,
}
# Unlike dense Qwen3's, its window covers every layer or none, whatever these keys say.
_ONE_KIND_OF_LAYER = {"layer_types": None, "max_window_layers": 0}


class _Config(BaseModel):
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def experts_at(self, index: int) -> ExpertsShape | None:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return None
        return read_experts(self.model_dump() | {"scoring_func": "softmax"}, biased=False)


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    refuse_features(raw, "shared_expert_intermediate_size")
    config = parse_config(_Config, raw)
    shape = qwen3.read_shape({**_DEFAULTS, **raw, **_ONE_KIND_OF_LAYER})
    experts = tuple(map(config.experts_at, range(len(shape.layers))))
    return replace(shape, architecture="qwen3_moe", experts=experts)


FAMILY = Family(
    model_types=("qwen3_moe",),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
)

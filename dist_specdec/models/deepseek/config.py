"""DeepSeek-V3 and V3.2: latent attention, and experts after the first few layers.

Llama's layer computes them, with layers/latent_attention.py and layers/experts.py as its halves.
models/common/manifests.py lists their tensors, and how each is split among ranks.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveInt

from dist_specdec.config.shapes import IndexerShape, LatentShape, ModelShape
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features, section
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.common.mtp import TRAILING_LAYERS
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {  # transformers'
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


class _Growth(BaseModel):
    beta: NonNegativeFloat
    original_max_position_embeddings: PositiveInt


class _Latent(BaseModel):
    kv_lora_rank: PositiveInt
    q_lora_rank: PositiveInt | None = None
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    llama_4_scaling: _Growth | None = None


class _Indexer(BaseModel):
    q_lora_rank: PositiveInt  # its queries start from the attention's
    qk_rope_head_dim: PositiveInt
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    rope_interleave: Literal[True] = True  # transformers' V3.2 has no other way


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    raw = {**_DEFAULTS, **raw}
    refuse_features(raw, "llama_4_scaling")  # Mistral's, which transformers' DeepSeek ignores
    indexer = _read_indexer(raw) if raw["model_type"] == "deepseek_v32" else None
    if not indexer:
        refuse_features(raw, "index_topk")
    return replace(
        read_layers(raw, indexer=indexer),
        architecture=raw["model_type"],
        experts=by_layer(raw, read_experts(raw)),
    )


def read_layers(
    raw: Mapping[str, Any],
    default_theta: float | None = 10_000.0,
    indexer: IndexerShape | None = None,
) -> ModelShape:
    """Latent attention with dense MLPs, as other families and draft heads use it."""
    refuse_features(raw, "sliding_window")
    config = parse_config(_Latent, raw)
    # To RoPE, and to the cache, this is attention with one KV head.
    rotary = {"head_dim": config.qk_rope_head_dim, "num_key_value_heads": 1, "layer_types": None}
    shape = llama.read_layers({**raw, **rotary}, default_theta)
    latent = LatentShape(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        interleaved=config.rope_interleave,
        indexer=indexer,
    )
    if growth := config.llama_4_scaling:
        period = growth.original_max_position_embeddings
        latent = replace(latent, growth=growth.beta, growth_period=period)
    scale = (latent.nope_dim + latent.rope_dim) ** -0.5 * _yarn_gain(raw) ** 2
    layer = replace(shape.layers[0], head_dim=config.v_head_dim, scale=scale, latent=latent)
    return replace(shape, architecture="deepseek_v3", layers=(layer,) * len(shape.layers))


def _yarn_gain(raw: Mapping[str, Any]) -> float:
    """YaRN's gain on whole queries and keys. `Rope.scale` reaches only their rotary parts."""
    rope = section(raw, "rope_scaling") or section(raw, "rope_parameters")
    if rope.get("rope_type", rope.get("type", "default")) == "default":
        return 1.0
    factor = max(float(rope.get("factor") or 1), 1)
    return 1 + 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(factor)


def _read_indexer(raw: Mapping[str, Any]) -> IndexerShape:
    refuse_features(raw, "indexer_rope_interleave")
    config = parse_config(_Indexer, raw)
    if config.index_head_dim < config.qk_rope_head_dim:
        raise CheckpointError(
            f"index_head_dim is {config.index_head_dim}, "
            f"less than qk_rope_head_dim ({config.qk_rope_head_dim})"
        )
    return IndexerShape(config.index_n_heads, config.index_head_dim, config.index_topk)


FAMILY = Family(
    model_types=("deepseek_v3", "deepseek_v32"),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
    mtp=TRAILING_LAYERS,
)

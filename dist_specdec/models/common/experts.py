"""Reading a mixture of experts from config.json."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features


class _Config(BaseModel):
    count: PositiveInt = Field(validation_alias=AliasChoices("n_routed_experts", "num_experts"))
    shared: NonNegativeInt = Field(
        0, validation_alias=AliasChoices("n_shared_experts", "num_shared_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    moe_shared_expert_intermediate_size: PositiveInt | None = None
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1


class _Layers(BaseModel):
    num_hidden_layers: PositiveInt
    first_k_dense_replace: NonNegativeInt = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


def read_experts(raw: Mapping[str, Any], gated: bool = True, biased: bool = True) -> ExpertsShape:
    """The experts that a config describes. A family with other defaults puts them in `raw`."""
    given = {key: value for key, value in raw.items() if value is not None}
    if raw.get("norm_topk_prob", True) is None:  # transformers takes this null for false
        given["norm_topk_prob"] = False
    config = parse_config(_Config, given)
    if biased and config.scoring_func != "sigmoid":  # transformers would use a sigmoid regardless
        refuse_features(raw, "scoring_func")
    count, groups, kept = config.count, config.n_group, config.topk_group
    if count % groups or kept > groups or (kept < groups and count < 2 * groups):
        raise CheckpointError(
            f"{count} experts cannot form n_group = {groups} groups with topk_group = {kept}"
        )
    if config.num_experts_per_tok > (within := count // groups * kept):
        raise CheckpointError(
            f"num_experts_per_tok is {config.num_experts_per_tok}, "
            f"but a token has {within} experts to choose from"
        )
    width = config.moe_intermediate_size
    return ExpertsShape(
        count=count,
        chosen=config.num_experts_per_tok,
        intermediate=width,
        shared=config.moe_shared_expert_intermediate_size or config.shared * width,
        scoring=config.scoring_func,
        biased=biased,
        groups=groups,
        chosen_groups=kept,
        renormalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        gated=gated,
        latent=config.moe_latent_size,
    )


def by_layer(raw: Mapping[str, Any], experts: ExpertsShape) -> tuple[ExpertsShape | None, ...]:
    """Each layer's experts or None, by `mlp_layer_types` or else `first_k_dense_replace`."""
    config = parse_config(_Layers, raw)
    depth, dense = config.num_hidden_layers, config.first_k_dense_replace
    kinds = config.mlp_layer_types or ["dense" if n < dense else "sparse" for n in range(depth)]
    if len(kinds) != depth:
        raise CheckpointError(f"mlp_layer_types lists {len(kinds)} layers, not {depth}")
    return tuple(experts if kind == "sparse" else None for kind in kinds)

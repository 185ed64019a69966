"""Mixtures of experts: their config keys, and their tensors, which are stored expert by expert."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.checkpoint.folder import Shapes
from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError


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
    """A family whose defaults differ from those above puts them in `raw`."""
    given = {key: value for key, value in raw.items() if value is not None}
    config = validate(_Config, given, CheckpointError, "config key")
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
    """`ModelShape.experts`, from `mlp_layer_types` or else `first_k_dense_replace`."""
    config = validate(_Layers, raw, CheckpointError, "config key")
    depth, dense = config.num_hidden_layers, config.first_k_dense_replace
    kinds = config.mlp_layer_types or ["dense" if n < dense else "sparse" for n in range(depth)]
    if len(kinds) != depth:
        raise CheckpointError(f"mlp_layer_types lists {len(kinds)} layers, not {depth}")
    return tuple(experts if kind == "sparse" else None for kind in kinds)


def mlp_tensors(module: str, hidden: int, width: int, gated: bool = True) -> Shapes:
    inward = ("gate_proj", "up_proj") if gated else ("up_proj",)
    tensors: Shapes = {f"{module}.{name}.weight": (width, hidden) for name in inward}
    return tensors | {f"{module}.down_proj.weight": (hidden, width)}


def experts_tensors(module: str, hidden: int, shape: ExpertsShape) -> Shapes:
    tensors: Shapes = {f"{module}.gate.weight": (shape.count, hidden)}
    if shape.biased:
        tensors[f"{module}.gate.e_score_correction_bias"] = (shape.count,)
    if shape.shared:
        tensors |= mlp_tensors(f"{module}.shared_experts", hidden, shape.shared, shape.gated)
    if shape.latent:
        tensors[f"{module}.fc1_latent_proj.weight"] = (shape.latent, hidden)
        tensors[f"{module}.fc2_latent_proj.weight"] = (hidden, shape.latent)
    for index in range(shape.count):
        name = f"{module}.experts.{index}"
        tensors |= mlp_tensors(name, shape.latent or hidden, shape.intermediate, shape.gated)
    return tensors

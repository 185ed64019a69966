"""K-EXAONE: normed heads and experts. Where some layers slide, the others have no RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from dist_specdec.config.shapes import ModelShape, Rope
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.common.experts import by_layer, read_experts
from dist_specdec.models.common.mtp import MtpLayout
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {  # transformers'
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-5,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}


class _Config(BaseModel):
    num_hidden_layers: PositiveInt
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: NonNegativeInt | Annotated[str, Field(pattern="^[LG]+$")] | None = 4

    def kinds(self) -> list[str]:
        """Each layer's type. A pattern of n means n - 1 local layers and a global one."""
        pattern = self.sliding_window and self.sliding_window_pattern
        cycle = pattern if isinstance(pattern, str) else "L" * ((pattern or 1) - 1) + "G"
        return self.layer_types or [
            "sliding_attention" if cycle[index % len(cycle)] == "L" else "full_attention"
            for index in range(self.num_hidden_layers)
        ]


class _MtpConfig(BaseModel):
    mtp_layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    mtp_sliding_windows: list[NonNegativeInt | None] | None = None


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    raw = {**_DEFAULTS, **raw}
    config = parse_config(_Config, raw)
    windows = {"layer_types": config.kinds(), "sliding_window": config.sliding_window}
    shape = llama.read_layers({**raw, **windows}, llama.DEFAULT_THETA)
    no_rope = Rope.none(shape.layers[0].head_dim)
    layers = tuple(
        replace(
            layer,
            head_norms=True,
            rope=no_rope if config.sliding_window and not layer.window else layer.rope,
        )
        for layer in shape.layers
    )
    experts = by_layer(raw, read_experts(raw))
    return replace(shape, architecture="exaone_moe", layers=layers, experts=experts)


def module_config(raw: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The config of an MTP module's layer, as a model of its own. Its MLP is dense."""
    config = parse_config(_MtpConfig, raw)
    kinds, windows = config.mtp_layer_types or ["full_attention"], config.mtp_sliding_windows
    module = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
    module["layer_types"] = [kind := kinds[index % len(kinds)]]
    if kind == "sliding_attention" and windows and (window := windows[index % len(windows)]):
        module["sliding_window"] = window
    return {**raw, **module}


def rename(stored: str) -> str | None:
    return llama.rename(stored.replace("mlp.e_score_", "mlp.gate.e_score_"))


FAMILY = Family(
    model_types=("exaone_moe",),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=rename,
    model=llama.MODEL,
    mtp=MtpLayout(
        module_config, ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    ),
)

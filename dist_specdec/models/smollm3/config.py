"""SmolLM3 checkpoints: Llama's layers, of which some have no RoPE (NoPE) and may slide."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from dist_specdec.config.shapes import ModelShape, Rope
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_disabled_windows
from dist_specdec.models.family import Family
from dist_specdec.models.llama import config as llama

_DEFAULTS = {  # transformers'
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}
_DEFAULT_THETA = 2_000_000.0


class _Config(BaseModel):
    num_hidden_layers: PositiveInt
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False

    def rotary_layers(self) -> list[bool]:
        """Whether each layer has RoPE."""
        count = self.num_hidden_layers
        if self.no_rope_layers is None:
            return [(index + 1) % self.no_rope_layer_interval != 0 for index in range(count)]
        if (listed := len(self.no_rope_layers)) < count:
            raise CheckpointError(f"no_rope_layers lists {listed} layers, not {count}")
        return self.no_rope_layers[:count]

    def kinds(self) -> list[str]:
        """Each layer's type. Unless they are listed, a window is for the layers without RoPE."""
        slides = self.use_sliding_window and self.sliding_window
        return self.layer_types or [
            "sliding_attention" if slides and not rotary else "full_attention"
            for rotary in self.rotary_layers()
        ]


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    config = parse_config(_Config, raw)
    refuse_disabled_windows(raw)
    shape = llama.read_layers({**_DEFAULTS, **raw, "layer_types": config.kinds()}, _DEFAULT_THETA)
    layers = tuple(
        layer if rotary else replace(layer, rope=Rope.none(layer.head_dim))
        for layer, rotary in zip(shape.layers, config.rotary_layers(), strict=True)
    )
    return replace(shape, architecture="smollm3", layers=layers)


FAMILY = Family(
    model_types=("smollm3",),
    read_shape=read_shape,
    manifest=llama.manifest,
    rename=llama.rename,
    model=llama.MODEL,
)

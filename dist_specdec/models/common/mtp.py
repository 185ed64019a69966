"""Where each family keeps its multi-token prediction modules."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt

from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError
from dist_specdec.models.exaone_moe import config as exaone_moe
from dist_specdec.models.nemotron_h import config as nemotron_h

PARTS = ("enorm", "hnorm", "eh_proj", "norm")  # of a module, besides its layers


@dataclass(frozen=True)
class Layout:
    module_config: Callable[[Mapping[str, Any], int], dict[str, Any]]  # of its layers alone
    parts: tuple[str, ...]  # the names of `PARTS`, given those of a module's first and last layers
    trailing: bool = False  # its layers are numbered on from the target's, not under `mtp.`
    mixer: str | None = None  # what both attention and MLP are called, if not their usual names


def _sparse_layer(raw: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {**raw, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "layer_types": None}


_INPUTS = "{first}.enorm", "{first}.hnorm", "{first}.eh_proj"
_DEEPSEEK = Layout(_sparse_layer, (*_INPUTS, "{last}.shared_head.norm"), trailing=True)
LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "exaone_moe": Layout(
        exaone_moe.module_config,
        ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    ),
    "glm4_moe": _DEEPSEEK,
    "nemotron_h": Layout(
        nemotron_h.module_config, (*_INPUTS, "{last}.final_layernorm"), mixer="mixer"
    ),
}


class _Config(BaseModel):
    count: NonNegativeInt | None = Field(
        1, le=1024, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )


class Modules:
    """The modules that a target's config describes. A family without a layout has none."""

    def __init__(self, raw: Mapping[str, Any], target: ModelShape) -> None:
        self.layout, self.count = LAYOUTS.get(target.architecture), 0
        if self.layout:
            self.count = validate(_Config, raw, CheckpointError, "config key").count or 0
        self._first = len(target.layers)

    def owns(self, stored: str) -> bool:
        if not (self.layout and self.layout.trailing):
            return bool(self.layout) and stored.startswith("mtp.")
        found = re.match(r"model\.layers\.(\d+)\.", stored)
        return bool(found and 0 <= int(found[1]) - self._first < self.count)

    def stored_name(self, name: str, size: int) -> str:
        """Of `layers.i.*` or `modules.k.PART.weight`, where a module has `size` layers."""
        assert self.layout
        kind, number, head, rest = name.split(".", 3)
        index = int(number)
        if kind == "modules":
            first, last = self._layer(index * size), self._layer((index + 1) * size - 1)
            return f"{self.layout.parts[PARTS.index(head)].format(first=first, last=last)}.{rest}"
        if head in ("self_attn", "mlp"):
            head = self.layout.mixer or head
        return f"{self._layer(index)}.{head}.{rest}"

    def _layer(self, index: int) -> str:
        trailing = self.layout and self.layout.trailing
        return f"model.layers.{self._first + index}" if trailing else f"mtp.layers.{index}"

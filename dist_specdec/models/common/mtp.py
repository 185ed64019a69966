"""Finding the multi-token prediction (MTP) modules in a target's checkpoint.

The target's reader skips them, and drafters/mtp drafts with them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt

from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.config import parse_config

PARTS = ("enorm", "hnorm", "eh_proj", "norm")  # of a module, besides its layers


@dataclass(frozen=True)
class MtpLayout:
    """How a family's checkpoints describe and name their MTP modules."""

    # From the target's config and a module's number, a config of that module's layers alone.
    module_config: Callable[[Mapping[str, Any], int], dict[str, Any]]
    parts: tuple[str, ...]  # the names of `PARTS`, given those of a module's first and last layers
    trailing: bool = False  # its layers are numbered on from the target's, not under `mtp.`
    mixer: str | None = None  # what both attention and MLP are called, if not their usual names


def _sparse_layer(raw: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {**raw, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "layer_types": None}


INPUT_PARTS = "{first}.enorm", "{first}.hnorm", "{first}.eh_proj"  # as most families name them
# DeepSeek-V3's, which others have copied: a layer with experts for each module.
TRAILING_LAYERS = MtpLayout(_sparse_layer, (*INPUT_PARTS, "{last}.shared_head.norm"), trailing=True)


class _Config(BaseModel):
    count: NonNegativeInt | None = Field(
        1, le=1024, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )


class MtpModules:
    """The modules that a target's config describes. A family without a layout has none."""

    def __init__(
        self, layout: MtpLayout | None, raw: Mapping[str, Any], target: ModelShape
    ) -> None:
        self.layout = layout
        self.count = 0
        if self.layout:
            self.count = parse_config(_Config, raw).count or 0
        self._first = len(target.layers)

    def owns(self, stored: str) -> bool:
        """Whether the tensor of this stored name belongs to a module."""
        if not (self.layout and self.layout.trailing):
            return bool(self.layout) and stored.startswith("mtp.")
        found = re.match(r"model\.layers\.(\d+)\.", stored)
        return bool(found and 0 <= int(found[1]) - self._first < self.count)

    def stored_name(self, name: str, size: int) -> str:
        """The stored name of `layers.i.*` or `modules.k.PART.weight`, at `size` layers each."""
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

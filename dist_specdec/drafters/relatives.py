"""Drafting methods that are not implemented, but whose checkpoints look like those that are.

Each keeps the config or the layers of EAGLE-3, DFlash or Llama, and could be misread as one.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from dist_specdec.errors import CheckpointError


class _Signs(NamedTuple):
    """What gives a method away in a config. Any one sign is enough."""

    class_pattern: str  # sought in `architectures`
    keys: tuple[str, ...] = ()  # if they are set


_EARLY_EAGLE = "EAGLE-1 and EAGLE-2"
_RELATIVES = {
    "P-EAGLE": _Signs("PEagle", ("ptd_token_id",)),
    _EARLY_EAGLE: _Signs(r"EagleLlama|ForCausalLMEagle\b"),
    "Domino": _Signs("Domino", ("gru_hidden_dim",)),
    "Medusa": _Signs("Medusa", ("medusa_num_heads",)),
}
_SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config")


def named_by_config(config: Mapping[str, Any]) -> str | None:
    """The unimplemented method that a draft checkpoint's config is for, if there is one."""
    classes = str(config.get("architectures"))
    sections = [config, *(config[key] for key in _SECTIONS if isinstance(config.get(key), dict))]
    for name, signs in _RELATIVES.items():
        has_key = any(section.get(key) for section in sections for key in signs.keys)
        if has_key or re.search(signs.class_pattern, classes):
            return name
    return None


def named_by_tensors(names: Collection[str]) -> str | None:
    """The unimplemented method that has these tensors, for configs that do not show it."""
    if "mask_hidden" in names:
        return "P-EAGLE"
    # Their `fc` comes before the layer too, but they norm neither its input nor their output.
    normed = any(name == "norm.weight" or name.endswith("hidden_norm.weight") for name in names)
    return _EARLY_EAGLE if "fc.weight" in names and not normed else None


def refuse_other_class(config: Mapping[str, Any], *methods: str) -> None:
    """Refuse a config that looks like one of these methods', but whose class names another.

    Trainers call a head's class `<Method>DraftModel`, so this finds relatives that are not listed.
    """
    named = re.search(r"(\w+)DraftModel", str(config.get("architectures")))
    if named and not any(method in named[1].lower() for method in methods):
        raise CheckpointError(f"{named[1]} drafters are not implemented")

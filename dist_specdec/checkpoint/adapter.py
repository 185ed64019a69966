"""Reading a LoRA adapter as PEFT saves it: which tensors it replaces, and which it adds to."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, FiniteFloat

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization.checks import FLOATS
from dist_specdec.checkpoint.weight_files import ADAPTER, WeightFiles
from dist_specdec.config.tensors import LowRankUpdate, StoredTensor
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

CONFIG = "adapter_config.json"

_PREFIX = "base_model.model."  # of every name: PEFT's two wrappers around the model
# A module's name, and then the part of its update that a tensor is.
_UPDATE_PART = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?"
)
# A module's name, the wrapper that PEFT put around it if any, and the name of its parameter.
_WHOLE_TENSOR = re.compile(
    r"(.+?)(?:\.(base_layer|original_module|modules_to_save)(?:\.default)?)?\.(\w+)"
)

# These make the adapter more than a sum of matrices, or train it against altered base weights.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
)
# PEFT names each variant of LoRA `use_…` or `…_config`. Any but these is refused, so that one
# that is newer than this code is not misread.
_MERGEABLE_VARIANTS = ("use_rslora", "use_dora", "eva_config", "megatron_config")
_INITIALISATIONS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


class _Config(BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    # Each is the ends of modules' names, or one regular expression.
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[str, FiniteFloat] | None = None  # by a regular expression for the module
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False  # a tied head then gets the embedding's LoRA


@dataclass
class Changes:
    """What an adapter does to a model's tensors, by their names in transformers.

    The fields apply in this order. Where two tensors are tied, a `reloaded` one changes both, and
    the others change only their own.
    """

    reloaded: dict[str, StoredTensor] = field(default_factory=dict)  # such as a resized embedding
    replaced: dict[str, StoredTensor] = field(default_factory=dict)  # PEFT's `modules_to_save`
    updates: dict[str, LowRankUpdate] = field(default_factory=dict)


class Adapter:
    """A PEFT LoRA in a folder or a hub repository, whose config has been checked."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        if not folder.holds(CONFIG) and (inner := sorted(folder.path.glob(f"*/{CONFIG}"))):
            raise folder.error(f"{CONFIG} is missing; there is one in {inner[0].parent}")
        raw = folder.json(CONFIG)
        with folder.named_in_errors():
            _refuse_unmergeable(raw)
            self.config = validate(_Config, raw, CheckpointError, f"{CONFIG}'s")
        self.weights = WeightFiles(folder, ADAPTER, pickles=True)

    def changes(self) -> Changes:
        """Every tensor of the adapter, sorted by what it does."""
        if not self.weights.exist:
            raise self.weights.missing("only that and adapter_model.bin are read")
        changes = Changes()
        parts: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in self._tensors():
            name = tensor.name.removeprefix(_PREFIX)
            if part := _UPDATE_PART.fullmatch(name):
                parts[part[1]][part[2]] = tensor
            elif ".lora_" not in name and (whole := _WHOLE_TENSOR.fullmatch(name)):
                module, wrapper, parameter = whole.groups()
                own = wrapper == "modules_to_save" or (not wrapper and self._saves(module))
                (changes.replaced if own else changes.reloaded)[f"{module}.{parameter}"] = tensor
            else:
                raise self.folder.error(f"tensor {tensor.name} is no part of a plain LoRA")
        for module, tensors in parts.items():
            if not self._targets(module):  # PEFT would drop these tensors without a word
                raise self.folder.error(
                    f"it has a LoRA for {module}, which the target_modules, exclude_modules "
                    f"or layers_to_transform of {CONFIG} leave out"
                )
            changes.updates[f"{module}.weight"] = self._update(module, tensors)
        return changes

    def _tensors(self) -> list[StoredTensor]:
        tensors = [
            StoredTensor(self.folder.source, path, name, entry.shape, entry.dtype, stamp=file.stamp)
            for path, file in self.weights.open().items()
            for name, entry in file.entries.items()
        ]
        if not tensors:  # trainers that shard a model save such files by mistake
            raise self.folder.error(f"{ADAPTER} holds no tensors")
        for tensor in tensors:
            if tensor.dtype not in FLOATS:
                raise self.folder.error(f"tensor {tensor.name} is {tensor.dtype}, not a float")
        return tensors

    def _targets(self, module: str) -> bool:
        """Whether the config asks for a LoRA on this module."""
        config = self.config
        if config.ensure_weight_tying and module.endswith("lm_head"):
            return True
        if config.exclude_modules and self._named(module, config.exclude_modules):
            return False
        layers = config.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        if layers and (layer := re.search(r"\.(\d+)\.", module)) and int(layer[1]) not in layers:
            return False
        named = config.target_modules
        return named is None or named == "all-linear" or self._named(module, named)

    def _named(self, module: str, names: list[str] | str) -> bool:
        if isinstance(names, str):
            return self._matches(names, module)
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except re.error as error:
            raise self.folder.error(f"{CONFIG} has a bad pattern {pattern!r}: {error}") from None

    def _saves(self, module: str) -> bool:
        """Whether PEFT trains a copy of this module, or of one that contains it."""
        return any(f"{saved}." in f"{module}." for saved in self.config.modules_to_save or ())

    def _update(self, module: str, parts: dict[str, StoredTensor]) -> LowRankUpdate:
        on_embedding = "embedding_A" in parts
        expected = ["embedding_A", "embedding_B"] if on_embedding else ["A", "B"]
        if self.config.use_dora and on_embedding:
            raise self.folder.error(f"use_dora on an embedding ({module}) is not implemented")
        if self.config.use_dora:
            expected.append("magnitude_vector")
        if sorted(parts) != expected:
            raise self.folder.error(
                f"{module} has lora_{', lora_'.join(sorted(parts))}, "
                f"but {CONFIG} implies lora_{', lora_'.join(expected)}"
            )
        a, b = parts[expected[0]], parts[expected[1]]
        if len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
            raise self.folder.error(
                f"the LoRA of {module} has shapes {list(a.shape)} and {list(b.shape)}, "
                "which make no matrix"
            )
        rank = a.shape[0]
        scale = self._alpha(module) / (rank**0.5 if self.config.use_rslora else rank)
        return LowRankUpdate(a, b, scale, on_embedding, parts.get("magnitude_vector"))

    def _alpha(self, module: str) -> float:
        """The first pattern that matches the end of the module's name decides, as in PEFT."""
        for pattern, alpha in (self.config.alpha_pattern or {}).items():
            if self._matches(rf"(.*\.)?({pattern})", module):
                return alpha
        return self.config.lora_alpha


def _refuse_unmergeable(raw: dict[str, Any]) -> None:
    if (kind := raw.get("peft_type")) != "LORA":
        raise CheckpointError(f"peft_type {kind!r} cannot be merged here; only LORA can")
    remedy = "cannot be merged here; merge it with PEFT's merge_and_unload, and run the result"
    if (start := raw.get("init_lora_weights")) not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        raise CheckpointError(f"an adapter with init_lora_weights {start!r} {remedy}")
    if raw.get("target_parameters"):  # PEFT sets it by itself
        raise CheckpointError(f"an adapter on MoE experts (target_parameters) {remedy}")
    for key, value in raw.items():
        is_variant = key.startswith("use_") or key.endswith("_config")
        if value and (key in _UNMERGEABLE or (is_variant and key not in _MERGEABLE_VARIANTS)):
            raise CheckpointError(f"an adapter with {key} {remedy}")

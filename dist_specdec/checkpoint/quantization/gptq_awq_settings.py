"""The settings of GPTQ and AWQ checkpoints, in the words of each tool that writes them.

Those are AutoGPTQ, GPTQModel, AutoAWQ and transformers.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from dist_specdec.checkpoint.quantization.checks import TABLES, matches, unsupported
from dist_specdec.config.tensors import Dialect
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

PER_CHANNEL = -1  # as a group size: all the inputs
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the first is the default
_FEATURES = {
    "is_marlin_format": "Marlin's layout",
    "activation": "quantized activations",
    "rotation": "rotated activations",
    "adapter": "an EoRA adapter",
}
_PACKING = {"pack_dtype": "int32", "pack_method": "reorder"}  # GPTQModel's key, and Quark's
_EXCLUDES, _INCLUDES = "-:", "+:"  # how a pattern in `dynamic` may begin


class Settings(BaseModel):
    """What a GPTQ or AWQ checkpoint declares. Its files say which matrices are quantized."""

    method: Literal["gptq", "awq"]
    origin: str  # the config key or the file that these come from
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit", "wbits"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    format: str = Field("", validation_alias=AliasChoices("checkpoint_format", "format"))
    version: str = ""  # AWQ's word for `format`
    backend: str = ""
    sym: bool = False  # GPTQ's. Unless it is given, the zeros are taken from the files
    zero_point: bool = True  # AWQ's opposite of `sym`
    desc_act: bool = False
    static_groups: bool = False
    meta: dict[str, Any] = {}
    dynamic: dict[str, dict[str, Any] | bool | None] = {}  # other settings, by pattern of modules
    lm_head: bool = False
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str]] = []

    @property
    def layout(self) -> str:
        """How the tensors are packed, such as `gptq_v2` or `gemm`."""
        if self.backend == "llm-awq":
            return self.backend
        version = self.version if self.method == "awq" else ""
        return (version or self.format or _LAYOUTS[self.method][0]).lower()

    @property
    def symmetric(self) -> bool:
        """Whether every zero point is said to be 8."""
        return self.sym if self.method == "gptq" else not self.zero_point

    @property
    def dialect(self) -> Dialect:
        if self.method == "awq":
            return "awq"
        if self.layout == "gptq_v2":
            return "gptq_v2"
        return "gptqmodel" if "gptqmodel" in str(self.meta.get("quantizer")) else "gptq"

    def for_module(self, module: str) -> "Settings":
        """These settings, with those of the first pattern in `dynamic` that includes a module."""
        for key, changes in self.dynamic.items():
            if not key.startswith(_EXCLUDES) and matches(key.removeprefix(_INCLUDES), module):
                return self.changed(changes)
        return self

    def changed(self, changes: object) -> "Settings":
        """These settings under one entry of `dynamic`."""
        return _checked(self.model_dump() | (changes if isinstance(changes, dict) else {}))

    def quantizes(self, module: str) -> bool:
        """Whether the quantizer would have taken a matrix. Only random weights need to ask."""
        if module.endswith((*TABLES, ".gate")):  # a router is left alone
            return False
        excluded = [
            key.removeprefix(_EXCLUDES) for key in self.dynamic if key.startswith(_EXCLUDES)
        ]
        if any(matches(pattern, module) for pattern in excluded):
            return False
        if module == "lm_head":
            return self.lm_head
        chosen = tuple(name for names in self.modules_in_block_to_quantize for name in names)
        if chosen and not module.endswith(chosen):
            return False
        return not any(part in module for part in self.modules_to_not_convert)


def method_of(found: Mapping[str, Any]) -> object:
    """The method of a quantizer's own settings file. Early ones do not name it."""
    if named := found.get("quant_method") or found.get("method"):
        return named
    if "w_bit" in found or "zero_point" in found:
        return "awq"
    return "gptq" if "bits" in found or "wbits" in found else None


def read_settings(found: Mapping[str, Any], method: str, origin: str) -> Settings:
    """The settings that `origin` holds. Those that are not implemented are refused."""
    given = {key: value for key, value in found.items() if value is not None}
    settings = _checked(given | {"method": method, "origin": origin})
    for pattern, changes in settings.dynamic.items():
        if not pattern.startswith(_EXCLUDES):
            settings.changed(changes)
    return settings


def _checked(given: Mapping[str, Any]) -> Settings:
    settings = validate(Settings, given, CheckpointError, f"{given['origin']} key")
    if problem := _problem(settings, given):
        raise unsupported(f"quant_method {settings.method!r} with {problem}")
    return settings


def _problem(settings: Settings, given: Mapping[str, Any]) -> str | None:
    """What is not implemented about these settings, if anything."""
    if settings.bits != 4:
        return f"{settings.bits}-bit weights (bits = {settings.bits})"
    if settings.layout not in _LAYOUTS[settings.method]:
        return f"the layout {settings.layout!r} (its format or version)"
    if settings.group_size < 1 and settings.group_size != PER_CHANNEL:
        return f"group_size {settings.group_size}"
    # With one group, or with groups fixed beforehand, the order leaves no trace in the files.
    if settings.desc_act and settings.group_size != PER_CHANNEL and not settings.static_groups:
        return "activation ordering (desc_act, g_idx)"
    for key, feature in _FEATURES.items():
        if given.get(key):
            return f"{feature} ({key})"
    for key, usual in _PACKING.items():
        if given.get(key, usual) != usual:
            return f"{key} {given[key]!r}"
    return None

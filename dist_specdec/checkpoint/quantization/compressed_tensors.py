"""compressed-tensors checkpoints: W4A16 and FP8, as config.json's `quantization_config` says.

`quant_method: fp8`, in which DeepSeek ships, is one of those schemes under other names.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from dist_specdec.checkpoint.quantization.checks import (
    FLOATS,
    PER_WORD,
    TABLES,
    matches,
    settle_group,
    take,
    unsupported,
)
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.tensors import Quantization, StoredTensor
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

_FORMATS = (None, "pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_STRATEGIES = {"I4": ("group", "channel"), "F8_E4M3": ("tensor", "channel", "block")}
_FEATURES = {
    "sparsity_config": "sparsity",
    "moe_sparsity_config": "sparsity",
    "transform_config": "transforms",
    "kv_cache_scheme": "KV scales",
}


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    strategy: str
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @property
    def dtype(self) -> str:
        return {("int", 4): "I4", ("float", 8): "F8_E4M3"}.get((self.type, self.num_bits), "")

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "group" and self.group_size:
            return 1, self.group_size
        return outputs if self.strategy == "tensor" else 1, inputs


class _Group(BaseModel):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None
    format: str | None = None


class Config(BaseModel):
    """A `quantization_config`: which modules are quantized, and by which scheme."""

    config_groups: dict[str, _Group]
    format: str | None = None
    ignore: list[str] | None = None

    def scheme(self, module: str) -> _Weights | None:
        """How a module's weight is quantized, or None if it is not.

        A module's own name outranks a pattern, which outranks its class.
        """
        kind = "Embedding" if module.endswith(TABLES) else "Linear"
        if any(_matches(target, module) or target == kind for target in self.ignore or ()):
            return None
        schemes = {t: group.weights for group in self.config_groups.values() for t in group.targets}
        named = sorted((t != module, t) for t in schemes if _matches(t, module))
        return schemes.get(named[0][1] if named else kind)


class _Fp8(BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None  # else one scale a matrix
    modules_to_not_convert: list[str] | None = Field(
        None, validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )
    expert_dtype: Literal["fp8"] | None = None


class _Fp8Config(Config):
    """`quant_method: fp8`, where only the files say which matrices are quantized.

    `plain` is a guess at those that are not, for random weights.
    """

    plain: tuple[str, ...]


def read_fp8(found: Mapping[str, Any]) -> Config:
    """The settings of `quant_method: fp8`."""
    fp8 = validate(_Fp8, found, CheckpointError, "quantization_config key")
    block = fp8.weight_block_size
    weights = _Weights(type="float", strategy="block" if block else "tensor", block_structure=block)
    return _Fp8Config(
        config_groups={"all": _Group(targets=["Linear"], weights=weights)},
        plain=("lm_head", "eh_proj", "weights_proj", *(fp8.modules_to_not_convert or ())),
    )


def read_config(found: Mapping[str, Any]) -> Config | None:
    """The settings of `quant_method: compressed-tensors`, or None if they quantize nothing."""
    for key, feature in _FEATURES.items():
        if found.get(key) and not (feature == "sparsity" and _is_dense(found[key])):
            raise unsupported(f"compressed-tensors with {feature} ({key})")
    if "sparsity_config" in found and not found.get("config_groups"):
        return None
    config = validate(Config, found, CheckpointError, "quantization_config key")
    for group in config.config_groups.values():
        for form in (config.format, group.format):
            if form not in _FORMATS:
                raise unsupported(f"compressed-tensors format {form!r}")
        if problem := _problem(group):
            raise unsupported(f"compressed-tensors with {problem}")
    return config


def _is_dense(sparsity: object) -> bool:
    """Whether a pruned model is stored like any other, with its zeros in place."""
    return isinstance(sparsity, dict) and sparsity.get("format") == "dense"


def _problem(group: _Group) -> str | None:
    """What is not implemented about a group's scheme, if anything."""
    if (weights := group.weights) is None:
        return "quantized activations alone"
    kind = f"{weights.type}{weights.num_bits} weights"
    if not weights.dtype:
        return kind
    if weights.strategy not in _STRATEGIES[weights.dtype]:
        return f"{kind} of strategy {weights.strategy!r}"
    if weights.strategy == "group" and (weights.group_size or 0) < 1:
        return f"group_size {weights.group_size}"
    if weights.strategy == "block" and not weights.block_structure:
        return "blocks of no block_structure"
    if weights.actorder not in (None, False, "weight", "static"):  # these leave columns in order
        return f"activation ordering (actorder {weights.actorder!r}, g_idx)"
    if weights.dtype != "I4" and not weights.symmetric:
        return f"asymmetric {kind}"
    if weights.dtype == "I4" and group.input_activations:
        return f"{kind} and quantized input_activations"
    return "quantized output_activations" if group.output_activations else None


def join(stored: dict[str, StoredTensor], config: Config, files: Mapping[Path, TensorFile]) -> None:
    """Replace the parts of each quantized matrix with one tensor."""
    endings = ".weight_scale", ".weight_packed"
    if isinstance(config, _Fp8Config):  # despite their name, these scales multiply the codes too
        for name in [name for name in stored if name.endswith(".weight_scale_inv")]:
            stored[name.removesuffix("_inv")] = stored.pop(name)
    for module in dict.fromkeys(n.rpartition(".")[0] for n in stored if n.endswith(endings)):
        if (scheme := config.scheme(module)) is None:
            raise CheckpointError(f"{module} is quantized, but quantization_config leaves it out")
        stored[f"{module}.weight"] = _matrix(stored, module, scheme, files)


def _matrix(
    stored: dict[str, StoredTensor], module: str, scheme: _Weights, files: Mapping[Path, TensorFile]
) -> StoredTensor:
    if scheme.dtype == "I4":
        outputs, inputs = _unpacked_shape(stored, module, files)
        codes = take(stored, f"{module}.weight_packed", ("I32",), (outputs, -(-inputs // PER_WORD)))
    else:
        codes = take(stored, f"{module}.weight", ("F8_E4M3",))
        outputs, inputs = codes.shape
        for unused in ("input_scale", "input_zero_point"):  # activations are never quantized here
            stored.pop(f"{module}.{unused}", None)
    tile, group = scheme.block(outputs, inputs)
    group = settle_group(module, scheme.dtype, inputs, group)
    grid = -(-outputs // tile), -(-inputs // group)
    sizes = [(1,), (), grid] if scheme.strategy == "tensor" else [grid]
    scales, zeros = take(stored, f"{module}.weight_scale", FLOATS, *sizes), None
    if not scheme.symmetric:
        zeros = take(stored, f"{module}.weight_zero_point", ("I32",), (-(-outputs // 8), grid[1]))
    how = Quantization("compressed-tensors", group, tile, scales, zeros)
    return replace(codes, shape=(outputs, inputs), dtype=scheme.dtype, quantization=how)


def _unpacked_shape(
    stored: dict[str, StoredTensor], module: str, files: Mapping[Path, TensorFile]
) -> tuple[int, int]:
    """The outputs and inputs of an INT4 matrix. One of a fused tensor's has no `weight_shape`."""
    codes = stored.get(f"{module}.weight_packed")
    if codes and codes.first_row is not None:
        return codes.shape[0], codes.shape[1] * PER_WORD
    size = take(stored, f"{module}.weight_shape", ("I64", "I32"), (2,))
    assert size.file
    outputs, inputs = (max(1, each) for each in files[size.file].integers(size.name).tolist())
    return outputs, inputs


def as_configured(tensor: StoredTensor, config: Config) -> StoredTensor:
    """A tensor of random values, quantized if a real checkpoint's would be."""
    module = tensor.name.removesuffix(".weight")
    fp8 = config if isinstance(config, _Fp8Config) else None
    plain = ".gate", *(fp8.plain if fp8 else ())  # a router is no Linear
    if len(tensor.shape) != 2 or module.endswith(plain) or not (scheme := config.scheme(module)):
        return tensor
    outputs, inputs = tensor.shape
    tile, group = scheme.block(outputs, inputs)
    group = settle_group(module, scheme.dtype, inputs, group)
    size, kind = (outputs, -(-inputs // group)), "F32" if fp8 else tensor.dtype
    scales = StoredTensor(tensor.source, None, f"{module}.weight_scale", size, kind)
    zeros = None if scheme.symmetric else replace(scales, name=f"{module}.weight_zero_point")
    how = Quantization("compressed-tensors", group, tile, scales, zeros)
    return replace(tensor, dtype=scheme.dtype, quantization=how)


def _matches(target: str, module: str) -> bool:
    return matches(target[3:], module) if target.startswith("re:") else target == module

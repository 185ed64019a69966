"""ExecuTorch's prequantized directory: torchao tensors, described in safetensors metadata."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from dist_specdec.checkpoint.quantization.checks import FLOATS, settle_group, take, unsupported
from dist_specdec.config.tensors import Quantization, StoredTensor
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

_TYPES = {"Int4Tensor": "I4", "IntxUnpackedToInt8Tensor": "I8"}
_PARTS = ("qdata", "scale", "zero_point")


class _Layout(BaseModel):
    block_size: tuple[PositiveInt, PositiveInt]
    activation_quantization: Any = None


class _Entry(BaseModel):
    layout: _Layout = Field(alias="_data")
    parts: list[str] = Field(alias="_tensor_data_names")


def join(stored: dict[str, StoredTensor], metadata: Mapping[str, str]) -> None:
    """Replace the parts of each matrix that one file's `metadata` lists with one tensor."""
    for name in map(str, _parse(metadata, "tensor_names", list)):
        raw = _parse(metadata, name, dict)
        if (kind := str(raw.get("_type"))) == "Tensor":
            continue
        if kind not in _TYPES:
            raise unsupported(f"{name} is torchao's {kind}, which")
        entry = validate(_Entry, raw, CheckpointError, f"metadata key of {name}")
        if extra := [part for part in entry.parts if part not in _PARTS]:
            raise unsupported(f"{name} has {extra[0]}, which")
        if entry.layout.activation_quantization is not None:
            raise unsupported(f"{name} has activation_quantization, which")
        if entry.layout.block_size[0] != 1:
            raise unsupported(f"{name} has block_size {list(entry.layout.block_size)}, which")
        stored[name] = _matrix(stored, name, _TYPES[kind], entry.layout.block_size[1])


def _matrix(stored: dict[str, StoredTensor], name: str, dtype: str, group: int) -> StoredTensor:
    module, _, leaf = name.rpartition(".")
    qdata, scale, zero_point = (f"{module}._{leaf}_{part}" for part in _PARTS)
    nibbles = dtype == "I4"
    codes = take(stored, qdata, ("U8", "I8") if nibbles else ("I8",))
    if nibbles and codes.dtype == "I8":  # the same names and metadata, but other arithmetic
        raise unsupported(f"{name} is stock torchao's Int4Tensor (signed codes), which")
    outputs, inputs = codes.shape[0], codes.shape[1] * (2 if nibbles else 1)
    group = settle_group(module, dtype, inputs, group)
    groups = -(-inputs // group)
    size = (groups, outputs) if nibbles else (outputs, groups)
    scales = take(stored, scale, FLOATS, size)
    zeros = take(stored, zero_point, (scales.dtype,) if nibbles else ("I8",), size)
    how = Quantization("executorch", group, 1, scales, zeros)
    return replace(codes, shape=(outputs, inputs), dtype=dtype, quantization=how)


def _parse(metadata: Mapping[str, str], key: str, kind: type) -> Any:
    try:
        value = json.loads(metadata[key])
    except (KeyError, ValueError):
        value = None
    if not isinstance(value, kind):
        raise CheckpointError(f"the safetensors metadata for {key} is missing or damaged")
    return value

"""Telling which quantized format a checkpoint has. A `Folder` knows the formats through this."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from dist_specdec.checkpoint import fused_experts
from dist_specdec.checkpoint.quantization import compressed_tensors, executorch, gptq_awq
from dist_specdec.checkpoint.quantization.checks import refuse_foreign, unsupported
from dist_specdec.checkpoint.quantization.gptq_awq_settings import (
    Settings,
    method_of,
    read_settings,
)
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import CheckpointError

_CONFIG_KEYS = ("quantization_config", "compression_config")
_GPTQ_AWQ_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
_QUANTO_FILE = "quantization_map.json"
# Where quantizers write their settings, besides config.json.
SETTINGS_FILES = [*_GPTQ_AWQ_FILES, _MODELOPT_FILE, _QUANTO_FILE]

Declaration = compressed_tensors.Config | Settings


def read_declaration(
    config: Mapping[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> Declaration | None:
    """The quantization that a checkpoint declares. One that is not implemented is refused.

    `config` is its config.json, which outranks the quantizers' own files. `read_json` gives one of
    those, empty if it is absent.
    """
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    for section in sections:
        for key in _CONFIG_KEYS:
            if section.get(key):
                return _from_config(section, key)
    for section in sections:
        if section.get("quantization"):
            raise _foreign_key(section["quantization"])
    return _from_files(read_json)


def _from_config(section: Mapping[str, Any], key: str) -> Declaration | None:
    """The quantization under one key of config.json, or of its `text_config`."""
    if not isinstance(found := section[key], dict):
        raise CheckpointError(f"config key {key} must hold a JSON object")
    if isinstance(nested := found.get("quantization_config"), dict):  # early compressed-tensors
        found = found | nested
    method = found.get("quant_method")
    if found.get("load_in_4bit") or found.get("load_in_8bit"):  # early files name no method
        method = "bitsandbytes"
    if method in ("gptq", "awq"):
        return read_settings(found, method, key)
    if method == "fp8":
        return compressed_tensors.read_fp8({"expert_dtype": section.get("expert_dtype")} | found)
    if method == "compressed-tensors" or (method is None and "sparsity_config" in found):
        return compressed_tensors.read_config(found)
    if method is None and section.get("quantization"):  # MLX writes both keys
        raise _foreign_key(section["quantization"])
    detail = f" ({found['quant_algo']})" if "quant_algo" in found else ""
    raise unsupported(f"{key} with quant_method {method!r}{detail}")


def _foreign_key(value: object) -> CheckpointError:
    """The error for config.json's key `quantization`, which transformers does not know."""
    maker = "MLX's " if isinstance(value, dict) and "bits" in value else ""
    return unsupported(f"{maker}quantization (config key quantization = {value!r:.80})")


def _from_files(read_json: Callable[[str], dict[str, Any]]) -> Declaration | None:
    """The quantization in a quantizer's own file, of which config.json shows nothing."""
    if modelopt := read_json(_MODELOPT_FILE):
        scheme = modelopt.get("quantization", modelopt)
        raise unsupported(f"ModelOpt's quantization ({_MODELOPT_FILE} has {scheme!r:.100})")
    if read_json(_QUANTO_FILE):
        raise unsupported(f"quanto's quantization ({_QUANTO_FILE})")
    for name in _GPTQ_AWQ_FILES:
        if found := read_json(name):
            if (method := method_of(found)) not in ("gptq", "awq"):
                raise unsupported(f"{name} with quant_method {method!r}")
            return read_settings(found, str(method), name)
    return None


def join_parts(
    stored: dict[str, StoredTensor], declared: Declaration | None, files: Mapping[Path, TensorFile]
) -> None:
    """Replace the parts of each quantized matrix with one tensor, under its plain name."""
    if isinstance(declared, Settings):
        gptq_awq.join(stored, declared)
    refuse_foreign(stored)
    if isinstance(declared, compressed_tensors.Config):
        fused_experts.separate_packed(stored)
        compressed_tensors.join(stored, declared, files)
    for file in files.values():
        if "tensor_names" in file.metadata:
            executorch.join(stored, file.metadata)


def absorb_spare_parts(found: dict[str, StoredTensor], expected: Container[str]) -> None:
    """Take out of `found` what a quantizer added to the model. Names are the manifest's."""
    gptq_awq.absorb_spare_biases(found, expected)


def as_declared(tensor: StoredTensor, declared: Declaration | None) -> StoredTensor:
    """A tensor of random values, quantized if a real checkpoint's would be."""
    if isinstance(declared, Settings):
        return gptq_awq.as_configured(tensor, declared)
    return compressed_tensors.as_configured(tensor, declared) if declared else tensor

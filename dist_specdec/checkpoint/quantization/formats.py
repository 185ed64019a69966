"""Telling which quantized format a checkpoint has. A `Folder` knows the formats through this."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dist_specdec.checkpoint.quantization import compressed_tensors, executorch
from dist_specdec.checkpoint.quantization.checks import refuse_foreign
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.tensors import StoredTensor

# Where quantizers write their settings, besides config.json.
SETTINGS_FILES = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"]

Declaration = compressed_tensors.Config


def read_declaration(
    config: Mapping[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> Declaration | None:
    """The quantization that a checkpoint declares. One that is not implemented is refused.

    `config` is its config.json. `read_json` gives another of its files, empty if that is absent.
    """
    return compressed_tensors.read_config(config)


def join_parts(
    stored: dict[str, StoredTensor], declared: Declaration | None, files: Mapping[Path, TensorFile]
) -> None:
    """Replace the parts of each quantized matrix with one tensor, under its plain name."""
    refuse_foreign(stored)
    if declared:
        compressed_tensors.join(stored, declared, files)
    for file in files.values():
        if "tensor_names" in file.metadata:
            executorch.join(stored, file.metadata)


def as_declared(tensor: StoredTensor, declared: Declaration | None) -> StoredTensor:
    """A tensor of random values, quantized if a real checkpoint's would be."""
    return compressed_tensors.as_configured(tensor, declared) if declared else tensor

"""Experts that a file stores fused: one 3-D tensor for a layer's, as transformers holds them.

Each expert's matrix is a run of such a tensor's rows. It is listed as a tensor of its own, so that
nothing else knows the layout, and a rank reads only its experts.
"""

import re
from dataclasses import replace
from itertools import product

from dist_specdec.checkpoint.quantization.checks import FLOATS
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import CheckpointError

# The matrices that lie one after the other in an expert's part of each fused tensor.
_MATRICES = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
# The experts' module, the fused tensor, and what a quantizer has added to that name.
_FUSED = re.compile(rf"(?P<module>.+\.experts)\.(?P<kind>{'|'.join(_MATRICES)})(?P<suffix>.*)")


def separated(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with each fused one replaced by its `experts.N.NAME.weight` matrices."""
    found = dict(tensors)
    for match in filter(None, map(_FUSED.fullmatch, tensors)):
        tensor = tensors[match.string]
        if match["suffix"] not in ("", ".weight") or tensor.dtype not in FLOATS:
            raise CheckpointError(
                f"quantized experts that are fused in one tensor ({tensor.name}) are implemented "
                "only for compressed-tensors' symmetric INT4; use a release with a tensor for each "
                "expert, or the plain one with quantize"
            )
        _separate(found, match, "weight")
    return found


def separate_packed(stored: dict[str, StoredTensor]) -> None:
    """Replace fused INT4 codes and their scales by each matrix's, in compressed-tensors' names."""
    for match in filter(None, map(_FUSED.fullmatch, list(stored))):
        if match["suffix"] == "_packed":
            stem = match.string.removesuffix("_packed")
            if not (scales := _FUSED.fullmatch(f"{stem}_scale")) or scales.string not in stored:
                raise CheckpointError(f"missing tensor {stem}_scale")
            stored.pop(f"{stem}_shape", None)  # the codes show it, and the manifest checks it
            _separate(stored, match, "weight_packed")
            _separate(stored, scales, "weight_scale")


def _separate(tensors: dict[str, StoredTensor], fused: re.Match[str], part: str) -> None:
    """Replace one fused tensor by its matrices, each under the name `experts.N.NAME.{part}`."""
    tensor, matrices = tensors.pop(fused.string), _MATRICES[fused["kind"]]
    if len(tensor.shape) != 3 or not all(tensor.shape) or tensor.shape[1] % len(matrices):
        wanted = "outputs" if len(matrices) == 1 else f"{len(matrices)} x outputs"
        raise CheckpointError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, not [experts, {wanted}, inputs]"
        )
    count, rows, columns = tensor.shape
    outputs = rows // len(matrices)
    for index, (expert, matrix) in enumerate(product(range(count), matrices)):
        name = f"{fused['module']}.{expert}.{matrix}.{part}"
        if name in tensors:
            raise CheckpointError(f"tensor {tensors[name].name} is in {tensor.name} too")
        tensors[name] = replace(tensor, shape=(outputs, columns), first_row=index * outputs)

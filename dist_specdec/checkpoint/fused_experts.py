"""Experts that a file stores fused: one 3-D tensor for a layer's, as transformers holds them.

Each expert's matrix is a run of such a tensor's rows. It is listed as a tensor of its own, so that
nothing else knows the layout, and a rank reads only its experts.
"""

import re
from dataclasses import replace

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
_FUSED = re.compile(rf"(.+\.experts)\.({'|'.join(_MATRICES)})(.*)")


def separated(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with each fused one replaced by its `experts.N.NAME.weight` matrices."""
    fused = {name: match for name in tensors if (match := _FUSED.fullmatch(name))}
    found = {name: tensor for name, tensor in tensors.items() if name not in fused}
    for name, match in fused.items():
        module, kind, suffix = match.groups()
        tensor, matrices = tensors[name], _MATRICES[kind]
        _check(tensor, suffix, len(matrices))
        count, rows, inputs = tensor.shape
        outputs = rows // len(matrices)
        names = [f"{module}.{expert}.{each}.weight" for expert in range(count) for each in matrices]
        for index, own_name in enumerate(names):
            if own_name in found:
                raise CheckpointError(f"tensor {found[own_name].name} is in {tensor.name} too")
            found[own_name] = replace(tensor, shape=(outputs, inputs), first_row=index * outputs)
    return found


def _check(tensor: StoredTensor, suffix: str, matrices: int) -> None:
    if suffix not in ("", ".weight") or tensor.dtype not in FLOATS:
        raise CheckpointError(
            f"quantized experts that are fused in one tensor ({tensor.name}) are not implemented; "
            "use a release with a tensor for each expert, or the plain one with quantize"
        )
    if len(tensor.shape) != 3 or not all(tensor.shape) or tensor.shape[1] % matrices:
        outputs = "outputs" if matrices == 1 else f"{matrices} x outputs"
        raise CheckpointError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, not [experts, {outputs}, inputs]"
        )

"""Checks that the quantized formats share: of a matrix's parts, and for unsupported formats."""

import re
from collections.abc import Iterable

from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import CheckpointError

FLOATS = ("BF16", "F16", "F32")
GROUP_STEP = 16  # the kernels take groups of a multiple of this many inputs
PER_WORD = 8  # 4-bit numbers in an int32
TABLES = ("embed_tokens", "embed_tokens_per_layer")  # modules that are an Embedding, not a Linear
SUPPORTED = (
    "supported: ExecuTorch's INT4/INT8 directory, compressed-tensors W4A16 and FP8, "
    "quant_method fp8, and 4-bit GPTQ and AWQ (GEMM)"
)

_FOREIGN = {  # by the end of a tensor's name
    (".qweight",): "GPTQ or AWQ without its settings (quantization_config)",
    (".absmax", ".SCB"): "bitsandbytes",
    (".biases",): "MLX's quantization",
    (".weight._data", ".weight._scale"): "quanto",
    (".weight_global_scale", ".weight_scale_2"): "NVFP4",
    (".W_q",): "HQQ's own format",
    ("g_idx",): "activation ordering (g_idx)",
    ("act_pre_scale", ".pre_quant_scale", ".act.scales"): "activation smoothing",
    (".k_scale", ".v_scale", ".kv_scale"): "a calibrated KV cache (KV scales)",
    (".bitmask",): "sparsity",
}


def unsupported(what: str) -> CheckpointError:
    """An error that names what is not implemented, and lists what is."""
    return CheckpointError(f"{what} is not implemented; {SUPPORTED}")


def refuse_foreign(names: Iterable[str]) -> None:
    """Refuse a checkpoint whose tensors' names show a quantization that is not implemented."""
    names = list(names)
    for endings, scheme in _FOREIGN.items():
        if name := next((name for name in names if name.endswith(endings)), None):
            raise unsupported(f"tensor {name} belongs to {scheme}, which")


def matches(pattern: str, module: str) -> bool:
    """Whether a module's name begins with a regular expression from the quantizer's settings."""
    try:
        return bool(re.match(pattern, module))
    except re.error as error:
        raise CheckpointError(f"quantization_config has a bad pattern {pattern}: {error}") from None


def take(
    stored: dict[str, StoredTensor], name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
) -> StoredTensor:
    """Remove one part of a quantized matrix from `stored`, such as its scales, and check it.

    It must have one of the `shapes`, or if none is given, be any matrix.
    """
    if (part := stored.pop(name, None)) is None:
        raise CheckpointError(f"missing tensor {name}")
    if part.dtype not in dtypes:
        raise CheckpointError(f"tensor {name} is {part.dtype}, not {'/'.join(dtypes)}")
    if not (part.shape in shapes if shapes else len(part.shape) == 2 and all(part.shape)):
        wanted = list(shapes[0]) if shapes else "a matrix"
        raise CheckpointError(
            f"tensor {name} has shape {list(part.shape)}, but its quantization implies {wanted}"
        )
    return part


def settle_group(module: str, dtype: str, inputs: int, group: int) -> int:
    """The group size as `Quantization` has it, if the kernels can use this matrix."""
    if dtype == "I4" and inputs % 2:
        raise CheckpointError(f"{module}: INT4 with an odd width ({inputs}) is not implemented")
    if group < inputs and group % GROUP_STEP:
        raise CheckpointError(
            f"{module}: groups of {group} are not implemented, only multiples of {GROUP_STEP}"
        )
    return min(group, inputs)

"""GPTQ and AWQ checkpoints: finding the parts of each INT4 matrix in the files' headers.

Both store a module's `qweight`, `qzeros` and `scales`, with the inputs first and eight 4-bit
numbers to an int32 word. They differ in how the words are filled, which `repacking` undoes.

    qweight   GPTQ `[inputs / 8, outputs]`; AWQ `[inputs, outputs / 8]`
    qzeros    `[groups, outputs / 8]`
    scales    `[groups, outputs]`
    g_idx     `[inputs]`, each input's group; optional
"""

from collections.abc import Container
from dataclasses import replace

from dist_specdec.checkpoint.quantization.checks import FLOATS, PER_WORD, settle_group, take
from dist_specdec.checkpoint.quantization.gptq_awq_settings import PER_CHANNEL, Settings
from dist_specdec.config.tensors import GPTQ_AND_AWQ, Quantization, StoredTensor
from dist_specdec.errors import CheckpointError


def join(stored: dict[str, StoredTensor], settings: Settings) -> None:
    """Replace the parts of each quantized matrix with one tensor."""
    modules = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    # A quantizer's own file may be left over from another model. transformers never reads it.
    if not modules and not settings.origin.endswith(".json"):
        raise CheckpointError(
            f"{settings.origin} has quant_method {settings.method!r}, but no tensor is a qweight; "
            "if the weights are not quantized, remove that key from config.json"
        )
    for module in modules:
        if f"{module}.weight" in stored:
            raise CheckpointError(f"{module} is stored twice: as a weight, and as a qweight")
        stored[f"{module}.weight"] = _matrix(stored, module, settings.for_module(module))


def _matrix(stored: dict[str, StoredTensor], module: str, settings: Settings) -> StoredTensor:
    codes = take(stored, f"{module}.qweight", ("I32",))
    if settings.method == "awq":
        inputs, outputs = codes.shape[0], codes.shape[1] * PER_WORD
    else:
        inputs, outputs = codes.shape[0] * PER_WORD, codes.shape[1]
    group = _group(module, inputs, settings)
    groups = -(-inputs // group)
    scales = take(stored, f"{module}.scales", FLOATS, (groups, outputs))
    zeros = take(stored, f"{module}.qzeros", ("I32",), (groups, -(-outputs // PER_WORD)))
    implied = [zeros] if settings.symmetric else []
    if f"{module}.g_idx" in stored:
        implied.append(take(stored, f"{module}.g_idx", ("I32", "I64"), (inputs,)))
    held_zeros = None if settings.symmetric else zeros
    how = Quantization(settings.dialect, group, 1, scales, held_zeros, tuple(implied))
    return replace(codes, shape=(outputs, inputs), dtype="I4", quantization=how)


def _group(module: str, inputs: int, settings: Settings) -> int:
    group = inputs if settings.group_size == PER_CHANNEL else settings.group_size
    return settle_group(module, "I4", inputs, group)


def absorb_spare_biases(found: dict[str, StoredTensor], expected: Container[str]) -> None:
    """Move each bias that the model has no place for into its GPTQ or AWQ matrix.

    AutoGPTQ gave every matrix a bias, of zeros where the model has none. That these are zeros is
    checked when the matrix is read.
    """
    for name in [name for name in found if name.endswith(".bias") and name not in expected]:
        weight_name = name.removesuffix("bias") + "weight"
        weight = found.get(weight_name)
        how = weight.quantization if weight else None
        if weight and how and how.dialect in GPTQ_AND_AWQ and found[name].dtype in FLOATS:
            how = replace(how, implied=(*how.implied, found.pop(name)))
            found[weight_name] = replace(weight, quantization=how)


def as_configured(tensor: StoredTensor, settings: Settings) -> StoredTensor:
    """A tensor of random values, quantized if a real checkpoint's would be."""
    module = tensor.name.removesuffix(".weight")
    if len(tensor.shape) != 2 or not settings.quantizes(module):
        return tensor
    settings = settings.for_module(module)
    outputs, inputs = tensor.shape
    group = _group(module, inputs, settings)
    size = outputs, -(-inputs // group)
    scales = StoredTensor(tensor.source, None, f"{module}.scales", size, "F16")
    zeros = None if settings.symmetric else replace(scales, name=f"{module}.qzeros")
    how = Quantization(settings.dialect, group, 1, scales, zeros)
    return replace(tensor, dtype="I4", quantization=how)

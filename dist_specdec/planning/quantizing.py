"""The option `quantize`: which of the target's matrices the ranks round as they load, and to what.

They are relabelled here, so the memory plan, the check of slices and any drafter that borrows them
see an ordinary quantized checkpoint. `checkpoint/quantization/rounding.py` does the arithmetic.
"""

from dataclasses import replace

from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.tensors import EMBEDDING, OUTPUT_HEAD, Quantization, StoredTensor
from dist_specdec.errors import ConfigError

GROUP = 32  # inputs that share a scale


def quantized(target: Checkpoint, quantize: str) -> Checkpoint:
    """The target as the ranks hold it under this value of the option."""
    if quantize == "none":
        return target
    if target.shape.encoder:
        raise ConfigError(
            f"quantize is not implemented for an encoder-decoder target "
            f"({target.shape.architecture}); leave it out"
        )
    if stored := next((each for each in target.tensors.values() if each.quantization), None):
        raise ConfigError(
            f"quantize is {quantize}, but the target is already quantized ({stored.name} is "
            f"{stored.dtype}); leave it out, or use the unquantized target"
        )
    tensors = dict(target.tensors)
    for name, spec in target.manifest.items():
        if len(spec.shape) == 2 and not (spec.fp32 or spec.never_rounded):
            # Errors in the head reach the logits directly, and a table that is only looked up costs
            # no time. An odd width does not fill its bytes.
            is_table = name in (EMBEDDING, OUTPUT_HEAD) or not spec.read_share
            needs_a_byte = is_table or spec.shape[1] % 2
            codes = "I8" if quantize == "int8" or needs_a_byte else "I4"
            tensors[name] = _rounded(tensors[name], codes)
    base_dtype = target.base_dtype or target.tensors[EMBEDDING].dtype
    return replace(target, tensors=tensors, base_dtype=base_dtype)


def _rounded(plain: StoredTensor, codes: str) -> StoredTensor:
    outputs, inputs = plain.shape
    shape = outputs, -(-inputs // GROUP)
    scales = StoredTensor(plain.source, None, f"{plain.name}_scale", shape, "F16")
    how = Quantization("rounded", min(GROUP, inputs), 1, scales, None, original=plain)
    return replace(plain, dtype=codes, quantization=how)

"""GPTQ and AWQ checkpoints, packed one number at a time, and the weights that they stand for."""

import json

import numpy as np
import torch

from tests.builders import DROP, read_tensors, variant

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
ASYMMETRIC = GPTQ | {"sym": False}
SCHEMES = {
    "awq": AWQ,
    "awq-g128": AWQ | {"group_size": 128, "version": "GEMM"},
    "awq-channel": AWQ | {"group_size": -1},
    "awq-sym": AWQ | {"zero_point": False},
    "gptq": GPTQ,
    "gptq-asym": ASYMMETRIC,
    "gptq-short-last-group": ASYMMETRIC | {"group_size": 96},
    "gptq-channel": ASYMMETRIC | {"group_size": -1, "desc_act": True},
    "gptq-static-groups": GPTQ | {"desc_act": True, "static_groups": True},
    "gptqmodel-asym": ASYMMETRIC | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    "gptq_v2": GPTQ | {"format": "gptq_v2"},
    "gptq_v2-asym": ASYMMETRIC | {"checkpoint_format": "gptq_v2"},
}


def projections(module):
    return module.endswith("_proj") and "vision" not in module


def write(source, folder, settings, wanted=projections, changes=None):
    """Write `folder`/packed, and `folder`/plain with the same matrices dequantized.

    `changes(module)` gives the settings in which a module differs.
    """
    packed, plain = {}, {}
    for name, weight in read_tensors(source).items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and wanted(module):
            parts, plain[name] = pack(weight, settings | (changes(module) if changes else {}))
            packed |= {name: DROP} | {f"{module}.{key}": part for key, part in parts.items()}
    return (
        variant(source, folder / "packed", {"quantization_config": settings}, packed),
        variant(source, folder / "plain", tensors=plain),
    )


def with_settings_file(source, folder, name, settings):
    """A copy of a checkpoint whose settings are in a quantizer's own file alone."""
    variant(source, folder, {"quantization_config": None})
    (folder / name).write_text(json.dumps(settings))
    return folder


def pack(weight, settings):
    """A module's tensors, and their value in fp32."""
    awq = settings["quant_method"] == "awq"
    inputs = weight.shape[1]
    size = inputs if settings["group_size"] == -1 else settings["group_size"]
    symmetric = not settings["zero_point"] if awq else settings["sym"]
    codes, scales, zeros = _round(weight.float(), size, symmetric)
    g_idx = torch.arange(inputs) // size
    value = (codes - zeros[:, g_idx]) * scales[:, g_idx].float()
    if awq:
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        return parts | {"scales": scales.T}, value
    if "gptq_v2" in settings.values():
        qzeros = _words(zeros.T)
    elif "meta" in settings:
        qzeros = _words(zeros.T) - 0x11111111
    else:
        qzeros = _words((zeros.T - 1) % 16)
    parts = {"qweight": _words(codes).T, "qzeros": qzeros, "g_idx": g_idx.int()}
    return parts | {"scales": scales.T}, value


def _round(weight, size, symmetric):
    """Codes, fp16 scales and zeros. One zero in eight is arbitrary, so that all 16 occur."""
    scales = torch.stack([part.abs().amax(1) / 7.5 for part in weight.split(size, 1)], 1).half()
    zeros = torch.full(scales.shape, 8)
    if not symmetric:
        generator = torch.Generator().manual_seed(0)
        near, arbitrary = (
            torch.randint(low, high, scales.shape, generator=generator)
            for low, high in ((6, 10), (0, 16))
        )
        zeros = torch.where(torch.rand(scales.shape, generator=generator) < 1 / 8, arbitrary, near)
    group = torch.arange(weight.shape[1]) // size
    codes = (weight / scales[:, group].float()).round().long() + zeros[:, group]
    return codes.clamp(0, 15), scales, zeros


def _words(numbers, order=range(8)):
    """Each eight of a row's numbers as an int32, with number `order[i]` in nibble i."""
    numbers = numbers.numpy().astype(np.uint32)
    words = sum(numbers[:, column::8] << 4 * nibble for nibble, column in enumerate(order))
    return torch.from_numpy(words.view(np.int32))

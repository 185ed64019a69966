"""Checkpoints that compressed-tensors writes, and what that library reads back from them."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn

from tests.builders import DROP, read_tensors, variant

INT4 = {"num_bits": 4, "type": "int"}
FP8 = {"num_bits": 8, "type": "float"}
SCHEMES = {
    "w4a16": {"weights": INT4 | {"strategy": "group", "group_size": 32}},
    "w4a16-asym": {"weights": INT4 | {"strategy": "group", "group_size": 32, "symmetric": False}},
    "w4a16-g128": {"weights": INT4 | {"strategy": "group", "group_size": 128}},
    "w4a16-channel": {"weights": INT4 | {"strategy": "channel"}},
    "w4a16-channel-asym": {"weights": INT4 | {"strategy": "channel", "symmetric": False}},
    "fp8-tensor": {
        "weights": FP8 | {"strategy": "tensor"},
        "input_activations": FP8 | {"strategy": "tensor"},
    },
    "fp8-channel": {
        "weights": FP8 | {"strategy": "channel"},
        "input_activations": FP8 | {"strategy": "token", "dynamic": True},
    },
    "fp8-block": {"weights": FP8 | {"strategy": "block", "block_structure": [128, 128]}},
}


def group(scheme, *targets):
    return SCHEMES[scheme] | {"targets": list(targets or ["Linear"])}


def compress(source, folder, groups, ignore=("lm_head",), dtype=torch.float32):
    """Write `folder`/packed, and `folder`/plain from the library's own decompression."""
    stored = read_tensors(source)
    model = _modules(stored, dtype)
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=named, ignore=list(ignore)))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
    names = list(model.state_dict())
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    dropped = {name: DROP for name in names if name in stored}
    packed = variant(source, folder / "packed", tensors=dropped | model.state_dict())
    compressor.update_config(packed)
    compressor.decompress_model(model)
    restored = {name: t for name, t in model.state_dict().items() if name in stored}
    return packed, variant(source, folder / "plain", tensors=restored)


def _modules(stored, dtype):
    """A tree with a module for each matrix, which serves for any architecture."""
    root = nn.Module()
    for name, weight in stored.items():
        if weight.ndim == 2 and name.endswith(".weight"):
            *parents, leaf, _ = name.split(".")
            node = root
            for parent in parents:
                if not hasattr(node, parent):
                    node.add_module(parent, nn.Module())
                node = getattr(node, parent)
            module = nn.Embedding(*weight.shape)
            if not leaf.startswith("embed_tokens"):
                module = nn.Linear(*reversed(weight.shape), bias=False)
            module.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
            node.add_module(leaf, module)
    return root


def _calibrate(module, args):
    weight = module.weight
    outputs, inputs = weight.shape
    rows, columns = args.block_structure or (
        outputs if args.strategy == "tensor" else 1,
        args.group_size or inputs,
    )
    padded = nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    for name, value in (("weight_scale", scale), ("weight_zero_point", zero)):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data.copy_(value.view(parameter.shape))

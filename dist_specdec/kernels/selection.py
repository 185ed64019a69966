"""Choosing a backend for a model."""

import logging

import torch

from dist_specdec.errors import ConfigError
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import Unavailable, load_library
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.spec.options import Options
from dist_specdec.spec.shapes import ModelShape

log = logging.getLogger(__name__)


def choose_kernels(
    options: Options, shape: ModelShape, device: torch.device, dtype: torch.dtype
) -> Kernels:
    if options.kernels == "native" or (options.kernels == "auto" and device.type == "cpu"):
        try:
            if device.type != "cpu":
                raise Unavailable("they run on CPUs only")
            if any(layer.head_dim % 16 or layer.head_dim > 512 for layer in shape.layers):
                raise Unavailable("they need head sizes that are multiples of 16, up to 512")
            return NativeKernels(dtype, load_library())
        except Unavailable as reason:
            if options.kernels == "native":
                raise ConfigError(f"the native kernels cannot be used: {reason}") from None
            log.warning("Using the slower torch kernels, not the native ones: %s", reason)
    return TorchKernels(device, dtype, options.exact)

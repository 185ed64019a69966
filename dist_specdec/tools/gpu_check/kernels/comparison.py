"""Comparing a kernel's result with the reference's, or with its own in another batch."""

import torch
from torch import Tensor

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.torch_backend import TorchKernels

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def reference(kernels: Kernels) -> Kernels:
    return TorchKernels(kernels.device, kernels.dtype)


def expect_close(found: Tensor, exact: Tensor, absolute: float, relative: float = 0) -> None:
    error = (found.double() - exact).abs()
    allowed = absolute + relative * exact.double().abs()
    if found.shape != exact.shape or not (error <= allowed).all():
        raise AssertionError(
            f"{int((~(error <= allowed)).sum())} of {error.numel()} values are wrong, by up to "
            f"{error.max():.3g} where {absolute:.3g} + {relative:.3g} x the value is allowed"
        )


def expect_same(found: Tensor, exact: Tensor, when: str) -> None:
    if not torch.equal(found, exact):
        raise AssertionError(
            f"{int((found != exact).sum())} of {found.numel()} values differ {when}, "
            f"by up to {(found.double() - exact.double()).abs().max():.3g}"
        )

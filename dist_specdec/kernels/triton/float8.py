"""Converting float8_e4m3fn by its bits, because Triton has the type only from sm_89 on."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def as_bytes(pool: Tensor) -> Tensor:
    """A pool as kernels take it: uint8 stands for float8."""
    return pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn else pool


@triton.jit
def decode(top: tl.tensor) -> tl.tensor:
    """fp32 from the top byte of an int32. The code for NaN reads as 480."""
    unbiased = (top >> 4) & -0x78100000  # 0x87F00000: the sign, then the other seven bits
    return unbiased.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """uint8 from fp32: to nearest, ties to even, saturating."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2^14, fp32's step is a subnormal's, so the sum does the rounding.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def read(pointers: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load cache entries as DTYPE, with zeros where they are not `wanted`."""
    entries = tl.load(pointers, wanted, 0.0)
    if entries.dtype == tl.uint8:
        entries = decode(entries.to(tl.int32) << 24)
    return entries.to(DTYPE)

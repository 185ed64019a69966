"""How a matrix lies in GPU memory, and how a kernel reads a tile of it."""

from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.sharding import MAX_GRAIN
from dist_specdec.config.summation import PartialSums
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import float8
from dist_specdec.kernels.triton.launching import blocks
from dist_specdec.kernels.triton.summation import left_to_right

_ROWS_AT_ONCE = 8192  # bounds the temporaries while packing
_WHOLE_ROW = 1 << 30  # the group of a matrix with one scale for each output
_MIN_BLOCK = 32  # inputs; if so many do not divide a matrix, its last block is padded
_UNIT = tl.constexpr(2.0**-22)  # the least subnormal times the greatest power of two


@dataclass(frozen=True)
class Matrix:
    """A matrix as `TritonKernels.pack` laid it out, for `read_tile`.

    Plain `data` is `[outputs, inputs]`.

    Quantized `data` is int32 `[inputs / block, outputs, words]`, so that a tile is contiguous.
    Field f of word w holds input f x words + w of its block: a thread of the tensor core's operand
    then needs every field of the words that it reads. Integer codes are stored unsigned.
    """

    data: Tensor
    outputs: int
    inputs: int
    sums: PartialSums
    bits: int = 0  # of a code; 0 if plain
    floating: bool = False  # whether the codes are float8
    scales: Tensor | None = None  # [groups, outputs]
    zeros: Tensor | None = None
    group: int = _WHOLE_ROW

    @property
    def block(self) -> int:
        """The number of inputs in a block of a quantized matrix."""
        return self.data.shape[2] * 32 // self.bits

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What a kernel needs of the matrix at run time, in the order of `read_tile`."""
        return self.data, self.scales, self.zeros, self.outputs, self.inputs

    @property
    def constants(self) -> dict[str, int]:
        """What a kernel needs of the matrix when it is compiled."""
        return {"BITS": self.bits, "FLOATING": self.floating, "GROUP": self.group}


def lay_out(weight: Tensor | Quantized, sums: PartialSums | None = None) -> Matrix:
    """Arrange `[outputs, inputs]` as `Matrix` describes. No value changes."""
    outputs, inputs = weight.shape
    order = sums or left_to_right(inputs)
    if not isinstance(weight, Quantized):
        return Matrix(weight.contiguous(), outputs, inputs, order)
    bits = 4 if weight.nibbles else 8
    fields = 32 // bits  # codes in a word
    block = sums.grain if sums else max(_MIN_BLOCK, gcd(inputs, MAX_GRAIN))
    count = blocks(inputs, block)
    data = weight.codes.new_empty(count, outputs, block // fields, 4, dtype=torch.uint8)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        codes = weight.codes[rows].view(torch.uint8)
        if weight.nibbles:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        elif weight.codes.dtype == torch.int8:
            codes = codes ^ 128
        codes = F.pad(codes, (0, -inputs % block)).unflatten(1, (count, fields, -1))
        codes = codes.permute(1, 0, 3, 2)
        data[:, rows] = codes[..., ::2] | codes[..., 1::2] << 4 if weight.nibbles else codes
    return Matrix(
        data=data.view(torch.int32)[..., 0],
        outputs=outputs,
        inputs=inputs,
        sums=order,
        bits=bits,
        floating=weight.codes.is_floating_point(),
        scales=weight.scales.T.contiguous(),
        zeros=None if weight.zeros is None else weight.zeros.T.contiguous(),
        group=weight.group if weight.group < inputs else _WHOLE_ROW,
    )


def as_stored(weight: Tensor | Quantized, quantize: bool, dtype: torch.dtype) -> Tensor | Quantized:
    """The values that are kept of a matrix. With `quantize`, one in bf16 is kept in INT8."""
    if quantize and dtype == torch.bfloat16 and not isinstance(weight, Quantized):
        return _to_int8(weight)
    return weight


def _to_int8(weight: Tensor) -> Quantized:
    """Quantize `[outputs, inputs]` to INT8, with one scale for each output."""
    codes = []
    scales = []
    for rows in weight.split(_ROWS_AT_ONCE):
        scales.append(rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 127)
        codes.append((rows / scales[-1]).round().to(torch.int8))
    return Quantized(torch.cat(codes), torch.cat(scales), zeros=None, group=weight.shape[1])


@triton.jit
def _field(words: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """Extract an integer code from each word, as (field - ZERO) x _UNIT, exactly.

    Converting an integer is slow, so it is read as a subnormal.
    """
    field = (words & (((1 << BITS) - 1) << AT)).to(tl.float32, bitcast=True)
    return field * 2.0 ** (127 - AT) - ZERO * _UNIT


@triton.jit
def read_tile(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    n: tl.tensor,
    held: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Load and dequantize an `[N, K]` tile: the matrix's rows `n`, from input `start` on.

    It has zeros where not `held` or past the last input. A quantized matrix gives fp32, and K must
    be its block.
    """
    if BITS == 0:
        k = start + tl.arange(0, K)
        inside = held[:, None] & (k < inputs)[None, :]
        tile = tl.load(data + n.to(tl.int64)[:, None] * inputs + k[None, :], inside, 0.0)
    else:
        WORDS: tl.constexpr = K * BITS // 32
        block = data + tl.cast(start // K, tl.int64) * outputs * WORDS
        words = tl.load(block + (n[:, None] * WORDS + tl.arange(0, WORDS)[None, :]), held[:, None])
        # With joins and constants alone, it expands straight into the operand's registers. An
        # `arange` of shifts would send the tile through shared memory.
        halves = tl.join(words, words >> 16)
        ZERO: tl.constexpr = 1 << (BITS - 1) if BITS == 8 or zeros is None else 0
        if FLOATING:
            tile = tl.join(float8.decode(halves << 24), float8.decode(halves << 16))
        elif BITS == 8:
            tile = tl.join(_field(halves, 0, 8, ZERO), _field(halves, 8, 8, ZERO))
        else:
            even = tl.join(_field(halves, 0, 4, ZERO), _field(halves, 8, 4, ZERO))
            tile = tl.join(even, tl.join(_field(halves, 4, 4, ZERO), _field(halves, 12, 4, ZERO)))
        tile = tl.permute(tl.reshape(tile, (N, WORDS, 32 // BITS)), (0, 2, 1))
        # Wider groups are read again every 32 inputs: a smaller load would not be prefetched.
        RUN: tl.constexpr = 32 if GROUP % 32 == 0 and K >= 32 else 16
        k = start + tl.arange(0, K // RUN) * RUN
        at = (k // GROUP * outputs)[None, :] + n[:, None]
        inside = held[:, None] & (k < inputs)[None, :]
        tile = tl.reshape(tile, (N, K // RUN, RUN))
        UNIT: tl.constexpr = 1.0 if FLOATING else _UNIT
        if zeros is not None:
            tile -= (tl.load(zeros + at, inside, 0.0).to(tl.float32) * UNIT)[:, :, None]
        tile *= (tl.load(scales + at, inside, 0.0).to(tl.float32) * (1 / UNIT))[:, :, None]
        tile = tl.reshape(tile, (N, K))
    return tile

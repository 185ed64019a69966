"""A checkpoint's quantized matrices in the layout that quantized.c reads. No value changes.

A matrix is cut into panels of outputs, and a panel into blocks of 8 inputs. An INT4 block is a
4-byte word for each output; an 8-bit one is a byte for each output, input after input.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.kernels.quantized import Quantized

BLOCK = 8  # inputs
# Both in the order of quantized.c's enums.
_KINDS = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_BYTES_AT_ONCE = 1 << 18  # packing works in cache-sized parts


@dataclass(frozen=True)
class PackedCodes:
    """A `Quantized` matrix in panels, for `NativeKernels.linear` and `embed`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    inputs: int
    outputs: int
    group: int
    run: int  # inputs that are summed before a scale is applied
    kind: int  # an index into _KINDS
    scale_type: int  # an index into _SCALE_TYPES
    rounds: bool  # whether inputs are rounded to bf16, the engine's dtype

    @property
    def fields(self) -> tuple[Tensor | int | None, ...]:
        """The fields of quantized.c's `Matrix`, whose order this class keeps."""
        return tuple(vars(self).values())

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.zeros) if t is not None)

    @property
    def staged_width(self) -> int:
        """The floats in a staged row of inputs: whole blocks, then the sum of each run."""
        return -(-self.inputs // BLOCK) * BLOCK + -(-self.inputs // self.run)


def pack_codes(
    weight: Quantized, dtype: torch.dtype, panel: int, grain: int, allocate: Callable[[int], Tensor]
) -> PackedCodes:
    """Lay a matrix out in panels of `panel` outputs, in bytes from `allocate`.

    A run lies within one group and one `grain` of inputs, so it lies within one leaf of the sum.
    Its zero is taken off at its end, before the sum can drown its own low bits.
    """
    outputs, inputs = weight.shape

    def by_panel(table: Tensor, unit: torch.dtype, multiple: int = 1) -> Tensor:
        """`[outputs, n]` to `[panels, n, panel]`, moving a `unit` at a time."""
        table = table.contiguous().view(torch.uint8)
        spare = -table.shape[1] % multiple
        width = table.shape[1] + spare
        rows = max(1, _BYTES_AT_ONCE // (panel * width)) * panel
        data = allocate(-(-outputs // panel) * panel * width)
        for part, target in zip(table.split(rows), data.split(rows * width), strict=True):
            units = F.pad(part, (0, spare, 0, -len(part) % panel)).view(unit)
            units = units.unflatten(0, (-1, panel)).transpose(1, 2)
            target.view(unit).view(units.shape).copy_(units)
        return data

    unit, block_bytes = (torch.int32, BLOCK // 2) if weight.nibbles else (torch.uint8, BLOCK)
    scale_type = weight.scales.dtype
    return PackedCodes(
        codes=by_panel(weight.codes, unit, block_bytes),
        scales=by_panel(weight.scales, scale_type),
        zeros=None if weight.zeros is None else by_panel(weight.zeros.to(scale_type), scale_type),
        inputs=inputs,
        outputs=outputs,
        group=weight.group,
        run=grain if weight.group >= inputs else math.gcd(weight.group, grain),
        kind=_KINDS.index(weight.codes.dtype),
        scale_type=_SCALE_TYPES.index(scale_type),
        rounds=dtype == torch.bfloat16,
    )

"""Quantized matrices in the layout that the C kernels read. No value changes.

A matrix is cut into panels of outputs, and a panel into blocks of 8 inputs. An INT4 block is a
4-byte word for each output; an 8-bit one is a byte for each output, input after input.
For integers.c, an INT8 block is instead two such words for each output, of codes plus 128.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.quantized import Quantized

BLOCK = 8  # inputs
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of codes.h's enum
_BYTES_AT_ONCE = 1 << 18  # packing works in cache-sized parts
_SIGN_BIT = 0x80  # flipping it adds 128 to an INT8 code, and makes it unsigned
_DRAFT_GROUP = 128  # inputs that share a scale in `round_to_int8`
_RUN_WORDS = 3  # the size of integers.c's `Run`


class Kind(IntEnum):
    """How packed codes are stored. The numbers are those of codes.h."""

    INT4 = 0
    INT8 = 1
    FLOAT8 = 2
    BIASED8 = 3


KINDS = {torch.uint8: Kind.INT4, torch.int8: Kind.INT8, torch.float8_e4m3fn: Kind.FLOAT8}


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
    kind: Kind
    scale_type: int  # an index into SCALE_TYPES
    rounds: bool  # whether inputs are rounded to bf16, the engine's dtype
    in_integers: bool  # whether integers.c multiplies by it, rather than quantized.c

    @property
    def fields(self) -> tuple[Tensor | int | None, ...]:
        """The fields of codes.h's `Matrix`, whose order this class keeps."""
        return tuple(vars(self).values())

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The first of the `fields`."""
        return self.codes, self.scales, self.zeros

    @property
    def numbers(self) -> tuple[int, ...]:
        """The rest of the `fields`."""
        return tuple(field for field in self.fields if isinstance(field, int))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    @property
    def staged_width(self) -> int:
        """The floats in a staged row of inputs: whole blocks, then what is known of each run."""
        padded = -(-self.inputs // BLOCK) * BLOCK
        runs = -(-self.inputs // self.run)
        return padded // 2 + runs * _RUN_WORDS if self.in_integers else padded + runs

    @property
    def kernels(self) -> tuple[str, str]:
        """The names of a product's two kernels: one stages the inputs, and one multiplies."""
        if self.in_integers:
            return "stage_integers", "multiply_integers"
        return "stage_for_codes", "multiply_codes"


def pack_codes(
    weight: Quantized,
    dtype: torch.dtype,
    grain: int,
    call: Caller,
    allocate: Callable[[int], Tensor],
) -> PackedCodes:
    """Lay a matrix out for the library that `call` runs, in bytes from `allocate`.

    A run lies within one group and one `grain` of inputs, so it lies within one leaf of the sum.
    Its zero is taken off at its end, before the sum can drown its own low bits.
    """
    outputs, inputs = weight.shape
    panel = call.constant("codes_panel_width")
    rounds = dtype == torch.bfloat16
    kind = KINDS[weight.codes.dtype]
    in_integers = rounds and kind != Kind.FLOAT8 and bool(call.constant("multiplies_integers"))
    if in_integers and kind == Kind.INT8:
        kind = Kind.BIASED8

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

    unit = torch.int32 if kind in (Kind.INT4, Kind.BIASED8) else torch.uint8
    codes = by_panel(weight.codes, unit, BLOCK // 2 if weight.nibbles else BLOCK)
    if kind == Kind.BIASED8:
        codes ^= _SIGN_BIT
    scale_type = weight.scales.dtype
    return PackedCodes(
        codes=codes,
        scales=by_panel(weight.scales, scale_type),
        zeros=None if weight.zeros is None else by_panel(weight.zeros.to(scale_type), scale_type),
        inputs=inputs,
        outputs=outputs,
        group=weight.group,
        run=grain if weight.group >= inputs else math.gcd(weight.group, grain),
        kind=kind,
        scale_type=SCALE_TYPES.index(scale_type),
        rounds=rounds,
        in_integers=in_integers,
    )


def round_to_int8(weight: Tensor) -> Quantized:
    """Round a drafter's plain matrix to the nearest INT8 codes, with a scale for each group."""
    inputs = weight.shape[1]
    group = min(_DRAFT_GROUP, inputs)
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = []
    rows = max(1, _BYTES_AT_ONCE // inputs)
    for part, target in zip(weight.split(rows), codes.split(rows), strict=True):
        groups = F.pad(part, (0, -inputs % group)).float().unflatten(1, (-1, group))
        scale = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30).bfloat16()
        target.copy_((groups / scale).round().flatten(1)[:, :inputs])
        scales.append(scale[..., 0])
    return Quantized(codes, torch.cat(scales), None, group)

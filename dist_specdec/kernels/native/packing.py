"""Packing plain weights into the layouts that linear.c reads.

A matrix is cut into panels of outputs, and a panel into steps along the inputs. A step holds a
4-byte word for each output: one fp32 input, or two bf16 ones.

Decoding is bound by reading these, so bf16 is stored in 12 bits, without loss. Nearly every weight
lies within 15 binades of its output's largest, so its exponent fits in 4 bits above an even floor.
The few others are listed as patches. The kernel restores every bit before it multiplies.
"""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.kernels.native.calls import Caller

_HUGE_PAGE = 2 << 20
_ARENA = 64 << 20  # bytes mapped at once, for small matrices to share
_CACHE_LINE = 64
_WEIGHTS_AT_ONCE = 1 << 18  # packing works in cache-sized parts
# The magnitudes that FLOAT8 holds: exponent fields 0x70 to 0x77.
_FLOAT8_LEAST = 2.0**-15
_FLOAT8_MOST = 2.0**-8 * 31 / 16
_MOST_PATCHED = 0.01  # beyond this share, as in a pruned matrix, plain bf16 is faster


class Format(IntEnum):
    """How a packed weight is stored. The numbers are those of panels.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT8 = 2
    BFLOAT12 = 3


@dataclass(frozen=True)
class Packed:
    """A plain matrix as `Packer` laid it out, for `NativeKernels.linear` and `embed`."""

    format: Format
    outputs: int
    inputs: int
    data: Tensor
    # FLOAT8's scales, or BFLOAT12's floor for both halves of a word.
    per_output: Tensor | None = None
    patches: Tensor | None = None  # place in a chunk of steps << 16 | bf16 value
    patch_starts: Tensor | None = None  # by panel and chunk
    row_major: bool = False  # its panels have one output each; it serves only as an embedding

    @property
    def steps(self) -> int:
        """The number of steps in a panel."""
        return self.inputs if self.format == Format.FLOAT32 else -(-self.inputs // 2)

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The tensors, in the order of linear.c's structs."""
        return self.data, self.per_output, self.patches, self.patch_starts

    @property
    def numbers(self) -> tuple[int, ...]:
        """The sizes and the format, in the order of linear.c's products."""
        return self.inputs, self.outputs, self.steps, self.format

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.tensors if part is not None)


class Packer:
    """Packs `[outputs, inputs]` matrices for `NativeKernels`.

    They lie one after another in huge pages, so that a pass is one long read.
    """

    def __init__(self, call: Caller) -> None:
        self._call = call
        self.panel = call.constant("panel_width")  # outputs
        self.chunk = call.constant("chunk_steps")  # steps that stay in L1 together
        self.words = call.constant("staged_words_a_pair")  # the most that a step of x takes
        self._room = torch.empty(0, dtype=torch.uint8)

    def plain(self, weight: Tensor) -> Packed:
        """Pack a matrix in its own dtype, fp32 or bf16."""
        form = Format.FLOAT32 if weight.dtype == torch.float32 else Format.BFLOAT16
        data, parts = self._parts(weight, 8 * weight.element_size())
        for part, target in parts:
            target.view(torch.int32).copy_(self._by_step(part.view(torch.int32)))
        return Packed(form, len(weight), weight.shape[1], data)

    def table(self, weight: Tensor) -> Packed:
        """An embedding, left where it is: a copy would double gigabytes at the end of loading."""
        form = Format.FLOAT32 if weight.dtype == torch.float32 else Format.BFLOAT16
        odd = form == Format.BFLOAT16 and weight.shape[1] % 2
        data = F.pad(weight, (0, 1)) if odd else weight.contiguous()
        return Packed(form, len(weight), weight.shape[1], data, row_major=True)

    def lossy(self, weight: Tensor) -> Packed:
        """Quantize bf16 to a byte a weight, `seeemmmm`, and a scale per output.

        Two vectors share one's lanes. A matrix that does not suit is packed plain.
        """
        if weight.dtype != torch.bfloat16 or weight.shape[1] % 4:
            return self.plain(weight)
        data, parts = self._parts(weight, 8)
        scales = []
        lanes = 2 * self._call.constant("vector_lanes")
        for part, target in parts:
            scales.append(part.abs().amax(1).float().clamp(min=1e-30) / _FLOAT8_MOST)
            size = (part.abs() / scales[-1][:, None]).clamp(_FLOAT8_LEAST, _FLOAT8_MOST)
            rounded = (size.view(torch.int32) + (1 << 18)) >> 19 & 0x7F
            codes = rounded.to(torch.uint8) | (part < 0).to(torch.uint8) << 7
            codes = self._by_step(codes.view(torch.int16)).view(torch.uint8)
            target.view(-1, lanes, 2).copy_(codes.view(-1, 2, lanes).transpose(1, 2))
        return Packed(
            Format.FLOAT8, len(weight), weight.shape[1], data, per_output=torch.cat(scales)
        )

    def lossless(self, weight: Tensor) -> Packed:
        """Pack a matrix with all its bits, in the format that this machine multiplies fastest."""
        pays = self._call.constant("twelve_bits_pay")
        return self.twelve_bits(weight) if pays else self.plain(weight)

    def twelve_bits(self, weight: Tensor) -> Packed:
        """Pack bf16 in 12 bits a weight, or plain if the matrix does not suit."""
        outputs, inputs = weight.shape
        if weight.dtype != torch.bfloat16 or inputs % 4:
            return self.plain(weight)
        panels = -(-outputs // self.panel)
        chunks = -(-inputs // (2 * self.chunk))
        floors = torch.zeros(panels * self.panel, dtype=torch.int32)
        starts = torch.zeros(panels * chunks + 1, dtype=torch.int64)
        self._call("survey", weight, floors, starts, None, None, outputs, inputs)
        starts = starts.cumsum(0)
        if starts[-1] > _MOST_PATCHED * weight.numel():
            return self.plain(weight)
        patches = torch.empty(int(starts[-1]), dtype=torch.int32)
        data = self.allocate(len(floors) * inputs * 3 // 2)
        self._call("squeeze", weight, floors, starts, patches, data, outputs, inputs)
        return Packed(
            Format.BFLOAT12,
            outputs,
            inputs,
            data,
            per_output=floors,
            patches=patches,
            patch_starts=starts,
        )

    def staged_width(self, matrix: Packed) -> int:
        """The floats that a row of a product's inputs may take, once staged in whole chunks."""
        return (matrix.steps + self.chunk) * self.words

    def allocate(self, size: int) -> Tensor:
        """Take the arena's next `size` bytes, which start on a cache line."""
        if size > len(self._room):
            length = -(-max(size, _ARENA) // _HUGE_PAGE) * _HUGE_PAGE
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._room = torch.frombuffer(memory, dtype=torch.uint8)
        taken = self._room[:size]
        self._room = self._room[-(-size // _CACHE_LINE) * _CACHE_LINE :]
        return taken

    def _parts(self, weight: Tensor, bits: int) -> tuple[Tensor, Iterator[tuple[Tensor, Tensor]]]:
        """Allocate room for a matrix, and pair each part of the matrix with its share of the room.

        The parts are padded to whole panels and steps.
        """
        spare = weight.shape[1] % 2 if weight.dtype == torch.bfloat16 else 0
        inputs = weight.shape[1] + spare
        panel = self.panel
        rows = max(1, _WEIGHTS_AT_ONCE // (panel * inputs)) * panel
        data = self.allocate(-(-len(weight) // panel) * panel * inputs * bits // 8)
        parts = (F.pad(part, (0, spare, 0, -len(part) % panel)) for part in weight.split(rows))
        return data, zip(parts, data.split(rows * inputs * bits // 8), strict=True)

    def _by_step(self, part: Tensor) -> Tensor:
        """Reorder `[outputs, steps]` to `[panels, steps, panel]`, flattened."""
        return part.view(-1, self.panel, part.shape[1]).transpose(1, 2).reshape(-1)

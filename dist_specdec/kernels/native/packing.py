"""Weights in the panel layout that linear.c reads."""

import contextlib
import mmap
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA = 64 << 20
_PANELS_AT_ONCE = 16  # bounds the scratch memory of packing


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2


@dataclass(frozen=True)
class Packed:
    data: Tensor
    scales: Tensor | None  # per output, for INT8
    format: Format
    outputs: int
    inputs: int
    steps: int


class Packer:
    """Packs matrices one after another into huge pages, so that a pass is one long read."""

    def __init__(self, panel: int) -> None:
        self._panel = panel
        self._room = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, quantize: bool) -> Packed:
        (outputs, inputs), panel = weight.shape, self._panel
        form = Format.INT8 if quantize else Format.BFLOAT16
        if weight.dtype == torch.float32:
            form = Format.FLOAT32
        per_step = 1 if form == Format.FLOAT32 else 2
        panels, steps = -(-outputs // panel), -(-inputs // per_step)
        dtype = torch.int8 if form == Format.INT8 else weight.dtype
        data = self.allocate(panels * steps * panel * per_step * dtype.itemsize).view(dtype)
        scales = []
        for part, target in zip(
            weight.split(_PANELS_AT_ONCE * panel),
            data.view(panels, steps, -1).split(_PANELS_AT_ONCE),
            strict=True,
        ):
            part = F.pad(part, (0, -inputs % per_step, 0, -len(part) % panel))
            if form == Format.INT8:  # a step is its even inputs, then its odd ones
                scales.append(part.abs().amax(1).float().clamp(min=1e-30) / 127)
                part = (part / scales[-1][:, None]).round().to(torch.int8)
                target = target.view(len(target), -1, panel)
            else:  # a step is a 4-byte word per output
                part, target = part.view(torch.int32), target.view(torch.int32)
            target.copy_(part.view(len(target), panel, -1).transpose(1, 2))
        return Packed(data, torch.cat(scales) if scales else None, form, outputs, inputs, steps)

    def allocate(self, size: int) -> Tensor:
        if size > len(self._room):
            length = -(-max(size, _ARENA) // _HUGE_PAGE) * _HUGE_PAGE
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._room = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._room = self._room[:size], self._room[-(-size // 64) * 64 :]
        return taken

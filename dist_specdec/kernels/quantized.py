"""A quantized matrix in memory, free of any checkpoint dialect."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A matrix as codes with scales by group. Checkpoint readers make it for `Kernels.pack`.

    weight[n, k] = (code[n, k] - zeros[n, k // group]) x scales[n, k // group], in fp32.

    `codes` is uint8 `[outputs, inputs / 2]` for INT4, with the even input in the low nibble; else
    int8 or float8_e4m3fn `[outputs, inputs]`. `group` is a multiple of 16, or all of the inputs;
    the last group may be short. Without `zeros`, the zero is 8 for INT4 and 0 otherwise.
    """

    codes: Tensor
    scales: Tensor  # [outputs, groups], in the floating type that the file has
    zeros: Tensor | None  # like `scales`; may be fractional
    group: int

    @property
    def nibbles(self) -> bool:
        """Whether the codes are INT4, two to a byte."""
        return self.codes.dtype == torch.uint8

    @property
    def shape(self) -> tuple[int, int]:
        codes_per_byte = 2 if self.nibbles else 1
        return len(self.codes), self.codes.shape[1] * codes_per_byte

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.zeros) if t is not None)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        return Quantized(self.codes[rows], self.scales[rows], zeros, self.group)

    def expand(self) -> Tensor:
        """Dequantize, to fp32 `[outputs, inputs]`."""

        def spread(per_group: Tensor) -> Tensor:
            return per_group.float().repeat_interleave(self.group, 1)[:, : self.shape[1]]

        codes = self.codes
        if self.nibbles:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        default_zero = 8 if self.nibbles else 0
        zeros = default_zero if self.zeros is None else spread(self.zeros)
        return (codes.float() - zeros) * spread(self.scales)

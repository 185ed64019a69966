"""Rounding a slice of a plain matrix to INT8 or INT4, as a rank loads it.

Groups are counted from the whole matrix's first input, and nothing is summed, so a weight's code
and scale are the same however the matrix is sliced.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.tensors import StoredTensor

# `read(rows, inputs)` gives that part of the plain matrix, in fp32 on the rank's device.
Read = Callable[[range, range], Tensor]
_VALUES_AT_ONCE = 1 << 19  # so that the fp32 temporaries stay in a CPU's cache
_INT4_ZERO = 8
_INT8_LIMIT = 127


def rounded_parts(
    stored: StoredTensor,
    read: Read,
    rows: range,
    inputs: range,
    groups: range,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """The codes of `[rows, inputs]` and the scales of `[rows, groups]`, as `Quantized` has them."""
    assert stored.quantization
    group = stored.quantization.group
    nibbles = stored.dtype == "I4"
    # A scale depends on its whole group, of which another rank may hold a part.
    needed = range(groups.start * group, min(groups.stop * group, stored.shape[1]))
    kept = slice(inputs.start - needed.start, inputs.stop - needed.start)

    width, code_type = (len(inputs) // 2, torch.uint8) if nibbles else (len(inputs), torch.int8)
    codes = torch.empty(len(rows), width, dtype=code_type, device=device)
    scales = torch.empty(len(rows), len(groups), dtype=torch.float16, device=device)
    step = max(1, _VALUES_AT_ONCE // len(needed))
    for first in range(0, len(rows), step):
        block = slice(first, first + step)
        values = read(rows[block], needed)
        if missing := -len(needed) % group:  # the matrix's last group is short
            values = F.pad(values, (0, missing))
        levels, scales[block] = _round(values.unflatten(1, (-1, group)), nibbles)
        levels = levels.flatten(1)[:, kept]
        codes[block] = _two_to_a_byte(levels) if nibbles else levels
    return codes, scales


def _round(values: Tensor, nibbles: bool) -> tuple[Tensor, Tensor]:
    """`[rows, groups, group]` as the nearest multiples of a scale, and `[rows, groups]` of those.

    The scales are those of llama.cpp's Q4_0 and Q8_0. INT4's levels are -8 to 7, so its scale
    takes the sign that puts the group's largest magnitude at -8, and no level is wasted.
    """
    if nibbles:
        highest, lowest = values.amax(2), values.amin(2)
        scales = torch.where(highest > -lowest, highest, lowest) / -_INT4_ZERO
        limits = -_INT4_ZERO, _INT4_ZERO - 1
    else:
        scales = values.abs().amax(2) / _INT8_LIMIT
        limits = -_INT8_LIMIT, _INT8_LIMIT
    scales = scales.half()
    divisors = torch.where(scales == 0, 1, scales.float())
    return (values / divisors[..., None]).round_().clamp_(*limits), scales


def _two_to_a_byte(levels: Tensor) -> Tensor:
    """INT4 levels, `[rows, inputs]`, as the values of `[rows, inputs / 2]` bytes."""
    even, odd = (levels + _INT4_ZERO).unflatten(1, (-1, 2)).unbind(2)
    return even.add(odd, alpha=16)

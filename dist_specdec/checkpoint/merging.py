"""Adding a LoRA's update to a slice of a matrix, as a rank loads it."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_specdec.config.tensors import StoredTensor

# `read(tensor, *spans)` gives those spans of a tensor's leading dimensions, as its file has them.
Read = Callable[..., Tensor]
_VALUES_AT_ONCE = 1 << 22  # in fp64, so that merging needs little more memory than the slice


def merged(
    stored: StoredTensor,
    read: Read,
    rows: range,
    columns: range,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """`[rows, columns]` of `W + scale * B @ A`.

    The sum is taken in fp64 and rounded once, so that its bits do not depend on the slicing.
    """
    update = stored.update
    assert update

    def precise(tensor: StoredTensor, *spans: range) -> Tensor:
        return read(tensor, *spans).to(device).double()

    # DoRA sets each row's length, so it needs whole rows.
    summed = range(stored.shape[1]) if update.magnitude else columns
    kept = slice(columns.start - summed.start, columns.stop - summed.start)
    rank = range(update.a.shape[0])
    if update.transposed:
        left, right = precise(update.a, rank, rows).T, precise(update.b, summed).T
    else:
        left, right = precise(update.b, rows), precise(update.a, rank, summed)

    result = torch.empty(len(rows), len(columns), dtype=dtype, device=device)
    step = max(1, _VALUES_AT_ONCE // len(summed))
    for first in range(0, len(rows), step):
        block = slice(first, first + step)
        values = precise(stored, rows[block], summed).addmm_(left[block], right, alpha=update.scale)
        if update.magnitude:
            values *= (precise(update.magnitude, rows[block]) / values.norm(dim=1))[:, None]
        result[block] = values[:, kept]
    return result

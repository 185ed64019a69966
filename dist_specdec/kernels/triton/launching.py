"""Host-side helpers for sizing and launching the Triton kernels."""

from collections.abc import Callable

import torch
import triton.language as tl

# Programs that fill a GPU: about one for every multiprocessor. It is fixed, and not read from the
# device, because it sets the order of sums.
FULL_WAVE = 128
TYPES = {torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_MIN_DOT_WIDTH = 16

# launch(kernel, grid, *arguments, **constants)
Launch = Callable[..., None]


def blocks(count: int, size: int) -> int:
    """The number of blocks of `size` that cover `count`."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def dot_width(count: int) -> int:
    """The least width that holds `count` values and that `tl.dot` takes."""
    return max(_MIN_DOT_WIDTH, power_of_two(count))

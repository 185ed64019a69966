"""What the kernel families share on the host."""

from collections.abc import Callable

import torch
import triton.language as tl

BUSY = 128  # about a program for every multiprocessor. Fixed, because it sets the order of sums
TYPES = {torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}

# launch(kernel, grid, *arguments, **constants)
Launch = Callable[..., None]


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that holds `count`."""
    return 1 << (count - 1).bit_length()

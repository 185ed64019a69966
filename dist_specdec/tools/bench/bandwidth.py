"""How fast this machine reads memory, which bounds a pass over the weights."""

import time
from collections.abc import Callable

import torch

from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import Unavailable, load_library

_BYTES = 1 << 30  # far larger than any cache
_TRIES = 8
_QUEUED = 32  # a GPU reads the buffer so fast that one launch and wait would show


def measure_ceiling(device: str, threads: int) -> float:
    """The device's memory bandwidth in GB/s: the best of several plain reads of a large buffer."""
    torch.set_num_threads(threads)
    reads = 1 if device == "cpu" else _QUEUED
    read = _reader(torch.device(device), reads)
    best = 0.0
    for _ in range(_TRIES):
        began = time.perf_counter()
        read()
        best = max(best, reads * _BYTES / (time.perf_counter() - began) / 1e9)
    return best


def _reader(device: torch.device, reads: int) -> Callable[[], object]:
    """A function that reads the buffer `reads` times, and returns once that is done."""
    if device.type == "cpu":
        try:
            return NativeKernels(torch.bfloat16, load_library()).reader(_BYTES)
        except Unavailable:
            pass
    buffer = torch.ones(_BYTES // 4, device=device)
    return lambda: [buffer.sum() for _ in range(reads)][-1].item()

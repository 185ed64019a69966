"""Recording a pass's kernel calls, to run them again in one call: CUDA graphs, for the CPU."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Recording:
    inputs: list[Tensor]
    calls: bytes = b""
    outputs: tuple[Tensor, ...] = ()


class Scratch:
    """Buffers for recorded calls, whose addresses must outlive the tensors made from them.

    A block is reused as soon as its tensor is dropped, which keeps a pass within the CPU's caches.
    All recordings share the blocks, so one's outputs hold only until the next one runs.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        size = 1 << (rows * width).bit_length()
        free = self._free[size]
        block = free.pop() if free else torch.empty(size).numpy()
        view = block[: rows * width].reshape(rows, width)
        weakref.finalize(view, free.append, block).atexit = False
        return torch.from_numpy(view)

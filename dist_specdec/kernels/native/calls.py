"""Calling the C kernels one at a time, or replaying a recorded pass, as CUDA graphs do."""

import ctypes
import struct
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_specdec.kernels.interface import Pass, Program
from dist_specdec.kernels.native.guard import unguarded, views_and_allocations_only

_CALL_BYTES = 24 * 8  # the size of `Call` in team.c
MAX_REPLAYED_ROWS = 64  # beyond this, Python's share of a pass is too small to matter
_POOLED_FLOATS = 1 << 18  # a fresh buffer this large would spend its time faulting pages in
THREADED_FLOATS = 1 << 13  # on a smaller input, a second thread does not pay for light work
# A product is cut into parts of about this many bytes of weights, or fewer where it has more rows.
_PART_BYTES = 1 << 20
_ROWS_PER_READ = 16  # rows whose arithmetic counts as much as reading the weights once
_MAX_PARTS_PER_THREAD = 8  # enough to even out a slow thread; every part has its overhead


@dataclass
class _Recording:
    """A program's calls, and the buffers whose addresses they hold."""

    calls: bytearray = field(default_factory=bytearray)
    allocated: list[Tensor] = field(default_factory=list)  # by torch; `calls` may point into them


class Caller:
    """Runs kernels of the C library, or records them. Each `NativeKernels` has one."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.threads = torch.get_num_threads()
        self._addresses: dict[str, int] = {}
        self._recording: _Recording | None = None
        self._free_blocks: defaultdict[tuple[int, bool], list[np.ndarray]] = defaultdict(list)

    def constant(self, name: str) -> int:
        """The value of an int64 that the library exports."""
        return ctypes.c_int64.in_dll(self._library, name).value

    def __call__(
        self, kernel: str, *arguments: Tensor | np.ndarray | float | None, parts: int = 0
    ) -> None:
        """Run a kernel, or store the call if a pass is being recorded.

        Arguments come in the order of the kernel's struct; a Python float is a C double. The work
        is cut into `parts`, by default one for each thread.
        """
        if kernel not in self._addresses:
            self._addresses[kernel] = ctypes.addressof(ctypes.c_char.in_dll(self._library, kernel))
        values: list[float] = [self._addresses[kernel], parts or self.threads]
        layout = "QQ"
        for argument in arguments:
            if isinstance(argument, Tensor):
                assert argument.is_contiguous()
                argument = argument.data_ptr()
            elif isinstance(argument, np.ndarray):
                argument = argument.ctypes.data
            layout += "d" if isinstance(argument, float) else "Q"
            values.append(argument or 0)
        call = struct.pack(layout, *values).ljust(_CALL_BYTES, b"\0")
        if self._recording:
            self._recording.calls += call
        else:
            self._run(call)

    def light_parts(self, x: Tensor) -> int:
        """How many parts to cut light work on `x` into: one a thread, unless `x` is small."""
        return 1 if len(x) == 1 or x.numel() < THREADED_FLOATS else self.threads

    def heavy_parts(self, pieces: int) -> int:
        """How many parts to cut heavy work into, given the `pieces` that it is worth.

        There are more parts than threads where the work allows, so that a slow thread takes fewer.
        """
        if self.threads == 1:
            return 1
        return self.threads * min(max(1, pieces // self.threads), _MAX_PARTS_PER_THREAD)

    def product_parts(self, weight_bytes: int, rows: int) -> int:
        """How many parts to cut a product into, if each of its weights meets so many rows."""
        return self.heavy_parts(weight_bytes * (1 + rows // _ROWS_PER_READ) // _PART_BYTES)

    def empty(self, rows: int, width: int) -> Tensor:
        """An fp32 buffer for a kernel to write.

        A recorded call's address must outlive the tensor, so it comes from blocks that are kept. A
        block is reused as soon as its tensor is dropped, which keeps a pass in the CPU's caches.
        Other large buffers have blocks too, apart from those, or each would fault its pages in.
        """
        if self._recording:
            with unguarded():
                return self._pooled(rows, width)
        if rows * width < _POOLED_FLOATS:
            return torch.empty(rows, width, dtype=torch.float32)
        return self._pooled(rows, width)

    def _pooled(self, rows: int, width: int) -> Tensor:
        size = 1 << (rows * width).bit_length()
        free = self._free_blocks[size, bool(self._recording)]
        block = free.pop() if free else torch.empty(size, dtype=torch.float32).numpy()
        view = block[: rows * width].reshape(rows, width)
        weakref.finalize(view, free.append, block).atexit = False
        return torch.from_numpy(view)

    def replayable(self, run: Pass) -> Pass:
        """Wrap `run`, to record it on first use at each shape of batch, and replay it after that.

        A replay is one call into C. Recording raises `NotReplayableError` if `run` computes with
        torch, or reads a value on the host.
        """
        recordings: dict[torch.Size, tuple[list[Tensor], Program]] = {}

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            shape = inputs[-1].shape  # the batch's fields and rows
            if shape[1] > MAX_REPLAYED_ROWS:
                return run(*inputs)
            if shape not in recordings:
                statics = [tensor.clone() for tensor in inputs]
                recordings[shape] = statics, self.record(partial(run, *statics))
            statics, program = recordings[shape]
            for static, fresh in zip(statics, inputs, strict=True):
                static.copy_(fresh)
            # Recordings share blocks, so the next one to run may overwrite these.
            return tuple(output.clone() for output in program())

        return replay

    def record(self, program: Program) -> Program:
        """Store the calls that `program` makes, and return what runs them in one call into C."""
        recording = self._recording = _Recording()
        try:
            with views_and_allocations_only(recording.allocated):
                outputs = program()
        finally:
            self._recording = None
        return partial(self._replay, bytes(recording.calls), outputs, recording.allocated)

    def _replay(
        self, calls: bytes, outputs: tuple[Tensor, ...], kept_alive: list[Tensor]
    ) -> tuple[Tensor, ...]:
        self._run(calls)
        return outputs

    def _run(self, calls: bytes) -> None:
        if self._library.run(calls, len(calls) // _CALL_BYTES, self.threads):
            raise TimeoutError("a peer did not reach a collective in time")

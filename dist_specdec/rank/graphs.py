"""CUDA graphs: capturing a program, and padding a pass to the few sizes that are captured."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Pass, Program

_pools: "weakref.WeakSet[GraphPool]" = weakref.WeakSet()


class GraphPool:
    """Graphs that share their memory, so a replay's results last only until the next of any."""

    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        _pools.add(self)

    def capture(self, program: Program) -> Program:
        """Capture a program without running it. Off a GPU, the program itself stands in.

        It must have run once, to compile its kernels and open NCCL's connections. The graph lasts
        as long as what this returns.
        """
        if self._handle is None:
            return program
        graph = torch.cuda.CUDAGraph()
        self._graphs.add(graph)
        # Thread-local, because NCCL's watchdog polls events from a thread of its own.
        capture = torch.cuda.graph(graph, pool=self._handle, capture_error_mode="thread_local")
        with _no_collection(), capture:
            outputs = program()

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    def release(self) -> None:
        """Destroy the graphs, which must not be replayed again."""
        while self._graphs:
            self._graphs.pop().reset()


def release_graphs() -> None:
    """Drop every graph. NCCL waits for those that hold its kernels before it lets a group go."""
    for pool in _pools:
        pool.release()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector: destroying a closed engine's graph would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def padded_rows(rows: int) -> int:
    """The rows that a pass is padded to. Each size costs a capture, so large ones lie apart."""
    if rows <= 16:
        return 1 << (rows - 1).bit_length()
    step = 16 if rows <= 256 else 64 if rows <= 1024 else 128
    return -(-rows // step) * step


@dataclass(frozen=True)
class _Bucket:
    """The graph for one shape of batch, with the buffers that it reads."""

    inputs: list[Tensor]
    padding: Tensor
    replay: Program


class PassGraphs:
    """A pass that runs as CUDA graphs. It is called like `run`: states, and then a batch's data.

    Padding rows stand at the start of a spare slot. The ranks of a group see the same sizes in the
    same order, so they capture together.
    """

    def __init__(self, run: Pass, pool: GraphPool, spare_slot: int, most_rows: int) -> None:
        self._run = run
        self._pool = pool
        self._spare_slot = spare_slot
        self._most_rows = most_rows
        self._buckets: dict[tuple[int, int], _Bucket] = {}  # by a batch's fields and padded rows
        self._outputs: list[Tensor] = []  # for the largest size; all sizes write into them

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *carried, data = inputs
        fields, rows = data.shape
        if rows > self._most_rows:
            return self._run(*inputs)
        size = padded_rows(rows)
        if (fields, size) not in self._buckets:
            self._buckets[fields, size] = self._prepare(size, carried, data)
        bucket = self._buckets[fields, size]
        for static, fresh in zip(bucket.inputs, carried, strict=False):
            static[:rows] = fresh
        torch.cat([data, bucket.padding[:, : size - rows]], 1, out=bucket.inputs[-1])
        return tuple(output[:rows].clone() for output in bucket.replay())

    def _prepare(self, size: int, carried: list[Tensor], data: Tensor) -> _Bucket:
        padding = data.new_zeros(len(data), size)
        Batch(padding).slots.fill_(self._spare_slot)
        statics = [*(state.new_zeros(size, state.shape[1]) for state in carried), padding.clone()]
        first = self._run(*statics)
        if not self._outputs:
            largest = padded_rows(self._most_rows)
            self._outputs = [output.new_empty(largest, output.shape[1]) for output in first]
        outputs = [output[:size] for output in self._outputs]

        def program() -> tuple[Tensor, ...]:
            return tuple(map(Tensor.copy_, outputs, self._run(*statics)))

        return _Bucket(statics, padding, self._pool.capture(program))

"""CUDA graphs: a pass is padded to one of a few sizes, captured once at each, and replayed."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_specdec.config.caches import BUCKETS
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Pass

Replay = Callable[[], tuple[Tensor, ...]]
_alive: "weakref.WeakSet[Graphs]" = weakref.WeakSet()


@dataclass(frozen=True)
class _Bucket:
    """The graph for one size, with the buffers that it reads."""

    inputs: list[Tensor]
    padding: Tensor
    replay: Replay


class Graphs:
    """A pass that runs as CUDA graphs. It is called like `run`: states, and then a batch's data.

    Padding rows are the start of a sequence in a spare slot. The ranks of a group see the same
    sizes in the same order, so they capture together.
    """

    def __init__(self, run: Pass, spare_slot: int) -> None:
        self._run = run
        self._spare_slot = spare_slot
        self._buckets: dict[int, _Bucket] = {}
        self._pool: Any = None
        _alive.add(self)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *carried, data = inputs
        rows = data.shape[1]
        size = next((size for size in BUCKETS if size >= rows), None)
        if size is None:
            return self._run(*inputs)
        if size not in self._buckets:
            self._buckets[size] = self._prepare(size, carried, data)
        bucket = self._buckets[size]
        for static, fresh in zip(bucket.inputs, carried, strict=False):
            static[:rows] = fresh
        torch.cat([data, bucket.padding[:, : size - rows]], 1, out=bucket.inputs[-1])
        # Buckets share their memory, so the next replay may overwrite the outputs.
        return tuple(output[:rows].clone() for output in bucket.replay())

    def _prepare(self, size: int, carried: list[Tensor], data: Tensor) -> _Bucket:
        padding = torch.arange(size, dtype=data.dtype, device=data.device).repeat(len(data), 1)
        Batch(padding).tokens.zero_()
        Batch(padding).slots.fill_(self._spare_slot)
        statics = [*(state.new_zeros(size, state.shape[1]) for state in carried), padding.clone()]
        return _Bucket(statics, padding, self._capture(lambda: self._run(*statics), data.device))

    def _capture(self, run: Replay, device: torch.device) -> Replay:
        if device.type != "cuda":
            return run
        run()  # compiles kernels and opens NCCL's connections, which a capture may not do
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog polls events from a thread of its own.
        capture = torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local")
        with _no_collection(), capture:
            outputs = run()
        self._pool = graph.pool()

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay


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


def release_graphs() -> None:
    """Drop every graph. NCCL waits for those that hold its kernels before it lets a group go."""
    for graphs in _alive:
        graphs._buckets.clear()

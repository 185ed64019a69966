"""The memory that a rank would take on a GPU, traced on the meta device."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist_specdec.kernels.sampling import gather_logits
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import PeerMemory
from dist_specdec.rank.graphs import GraphPool
from tests.rank.blank_reports import read_blank_report
from tests.support import skip_unless

META = torch.device("meta")


@dataclass
class Heap:
    """The bytes of the tensors that are alive, and the most that they have been."""

    live: int = 0
    peak: int = 0

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class Heaps(TorchDispatchMode):
    """Counts every meta tensor for as long as it lives, and those of graphs apart.

    On a GPU a graph's tensors come from a pool that only other graphs can reuse.
    """

    def __init__(self):
        super().__init__()
        self.eager, self.graphs = Heap(), Heap()
        self._heap = self.eager
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._heap.add(storage.nbytes())
            weakref.finalize(storage, self._heap.add, -storage.nbytes())

    def capture(self, program):
        self._heap = self.graphs
        outputs = program()
        self._heap = self.eager
        return lambda: outputs


@contextmanager
def traced_gpu(tp):
    """Yields the `Heaps` of a first rank. Kernels and collectives do nothing, and tokens are 0."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    from dist_specdec.kernels.triton.backend import TritonKernels

    def nothing(*_, **__):
        """In place of a mock, which would keep its arguments alive."""

    def blank_logprobs(sampler, logits, tokens, counts):
        gather_logits(sampler._kernels, logits, sampler._columns)  # all else is a row at a time
        return [None] * len(tokens)

    heaps, group = Heaps(), Group(0, tp, mock.Mock())
    if tp > 1:
        group.peer_memory = PeerMemory(torch.empty(tp, dtype=torch.int64, device=META))
    with (
        mock.patch.object(TritonKernels, "_launch", nothing),
        mock.patch.object(GraphPool, "capture", heaps.capture),
        mock.patch(
            "dist_specdec.rank.runner.download", lambda words: np.zeros(len(words), np.int32)
        ),
        mock.patch("dist_specdec.rank.runner.read_report", read_blank_report),
        mock.patch("dist_specdec.layers.sampler.Sampler.logprobs", blank_logprobs),
        mock.patch("dist_specdec.rank.loading.form_groups", return_value={range(tp): group}),
        mock.patch("dist_specdec.parallel.group._all_gather", nothing),
        mock.patch("torch.distributed.all_to_all_single", nothing),
        heaps,
    ):
        yield heaps

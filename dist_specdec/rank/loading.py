"""Building a rank from a plan: its process groups, its shards of each model, and its runner."""

import ctypes
import math
import os
import socket
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dist_specdec.cache.kv import KvCache
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.drafters.registry import METHODS
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.interface import Kernels, Pass
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.registry import FAMILIES
from dist_specdec.notices import announced_if_slow
from dist_specdec.parallel.group import Group, form_groups
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.fitting import await_memory, fit
from dist_specdec.rank.forcing import ForcingRunner
from dist_specdec.rank.graphs import Graphs
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.verifier import Verifier
from dist_specdec.rank.warmup import warm_up_steps
from dist_specdec.results import RankInfo

Progress = Callable[[float], None]
RunnerFactory = Callable[[Plan, torch.device, dict[range, Group]], Runner]
# How often freed memory is returned during a load: enough to precede each of the largest tensors.
_TRIMS = 32


def choose_device(wanted: str, local_rank: int = 0) -> torch.device:
    """The device for a rank, given the `device` option and its number on its host."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("device is cuda, but torch sees no GPU; use --device cpu")
    # A launcher either shows each process all of a node's GPUs, or only its own.
    visible = torch.cuda.device_count()
    if 1 < visible <= local_rank:
        raise ConfigError(f"local rank {local_rank} needs a GPU, but this node shows {visible}")
    device = torch.device("cuda", local_rank % visible)
    torch.cuda.set_device(device)
    return device


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Turn an out-of-memory error into a ConfigError, since a restart would only run out again."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"the weights and KV do not fit; lower kv_cache_memory or raise tp: {error}"
        ) from None


class Rank:
    """One tensor-parallel worker, with its slices of the target, the drafter or both.

    Making one loads the weights. All ranks do that at once, since they form groups on the way.
    """

    @torch.inference_mode()
    @_explaining_lack_of_memory()
    def __init__(
        self,
        plan: Plan,
        rank: int,
        device: torch.device,
        store: dist.Store | None,
        progress: Progress,
        make_runner: RunnerFactory | None = None,
    ) -> None:
        placement = plan.placement
        members = [placement.world, placement.target, placement.draft]
        await_memory(plan, rank, device, partial(progress, 0.0))  # NCCL needs some too
        groups = form_groups(store, rank, members, device, plan.options.step_timeout)
        plan = fit(plan, groups[placement.world], device)
        make_runner = make_runner or (ForcingRunner if plan.teacher_forcing else Runner)
        self._runners = [make_runner(variant, device, groups) for variant in plan.variants]
        self._runner = self._runners[0]

        loader = _Loader(plan, rank, device, progress)
        if rank in placement.target:
            loader.load_target(self._runners, groups[placement.target])
        if rank in placement.draft:
            for runner in self._runners:
                loader.load_drafter(runner, groups[placement.draft])
        _return_freed_memory()
        if device.type == "cuda":
            with announced_if_slow("Compiling the GPU kernels and capturing graphs"):
                self.warm_up()
            for group in groups.values():
                group.set_timeout(plan.options.step_timeout)
        self.info = RankInfo(
            rank=rank,
            role=placement.role(rank),
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(device),
            kernels=loader.shards[0].kernels.name,
            threads=torch.get_num_threads(),
            weight_bytes=round(loader.shards[0].bytes_per_pass),
            kv_cache_memory=plan.options.kv_cache_memory,
        )

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        return self._runner.step(step)

    def use_variant(self, index: int) -> None:
        """Run later steps under this one of `Plan.variants`."""
        self._runner = self._runners[index]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile kernels and capture graphs now, so that no request waits for that."""
        for runner in self._runners:
            for step in warm_up_steps(runner.plan):
                runner.step(step)


class _Loader:
    """Reads one rank's shards, and gives its runners their models and KV caches."""

    def __init__(self, plan: Plan, rank: int, device: torch.device, progress: Progress) -> None:
        self._plan = plan
        self._device = device
        self._packed: dict[Hashable, Any] = {}
        self.shards: list[Shard] = []  # the target's first, if this rank holds it
        checkpoints = [plan.target] if rank in plan.placement.target else []
        if rank in plan.placement.draft:
            checkpoints += [variant.draft.checkpoint for variant in plan.variants if variant.draft]
        self._on_read = _counter(checkpoints, progress)

    def load_target(self, runners: Sequence[Runner], group: Group) -> None:
        """One copy of the target serves all runners. Each has a KV cache of its own."""
        shape = self._plan.target.shape
        shard = self._shard(self._plan.target, group, quantize=False)
        model = FAMILIES[shape.architecture].model_class()(shard, shape)
        for runner in runners:
            cache = KvCache(runner.plan, False, shard.kernels, group)
            sampler = runner.target_sampler(shard, model.vocabulary, shape.vocab)
            runner.caches.append(cache)
            runner.verifier = Verifier(runner.plan, model, cache, sampler)
            if shape.encoder:
                runner.encodings.append(Encoding(runner.plan, shard, shape, cache, draft=False))

    def load_drafter(self, runner: Runner, group: Group) -> None:
        if (draft := runner.plan.draft) is None:
            return
        shard = self._shard(draft.checkpoint, group, draft.quantize)
        target_layers = runner.caches[0].layers if runner.caches else []
        cache = KvCache(runner.plan, True, shard.kernels, group, target_layers)
        runner.caches.append(cache)
        vocab = self._plan.target.shape.vocab
        setup = DrafterSetup(shard, draft, cache, vocab, runner.draft_sampler)
        runner.drafter = METHODS[draft.method].drafter_factory()(setup)
        if (shape := draft.checkpoint.shape).encoder:
            runner.encodings.append(Encoding(runner.plan, shard, shape, cache, draft=True))

    def _shard(self, checkpoint: Checkpoint, group: Group, quantize: bool) -> Shard:
        options = self._plan.options
        dtype = getattr(torch, self._plan.dtype)
        kernels = choose_kernels(options, checkpoint.shape, self._device, dtype)
        weights = Weights(checkpoint, self._device, self._on_read)
        recorder = _recorder(options, kernels, group)
        shard = Shard(kernels, group, weights, recorder, quantize, self._packed, options.exact)
        self.shards.append(shard)
        return shard


def _recorder(options: Options, kernels: Kernels, group: Group) -> Callable[[Pass], Pass] | None:
    """How passes are recorded for replay: as CUDA graphs, or in the backend's own way."""
    if not options.graphs:
        return None
    if kernels.capturable:
        return partial(Graphs, spare_slot=options.max_batch + 1)
    return partial(kernels.replayable, group=group)


def _return_freed_memory() -> None:
    """Hand freed memory back: glibc keeps packing's buffers, which can be a third of a rank."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _counter(checkpoints: list[Checkpoint], progress: Progress) -> Callable[[StoredTensor], None]:
    """A callback for each tensor read, which reports progress and returns freed memory."""
    distinct = {tensor for each in checkpoints for tensor in each.tensors.values()}
    total = sum(math.prod(tensor.shape) for tensor in distinct)
    done = 0

    def on_read(tensor: StoredTensor) -> None:
        nonlocal done
        before, done = done, done + math.prod(tensor.shape)
        if _TRIMS * before // total != _TRIMS * done // total:
            _return_freed_memory()
        progress(min(1.0, done / total))

    return on_read

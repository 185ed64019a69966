"""Building a rank from plans: its groups, its shards and a runner per plan."""

import ctypes
import math
import os
import socket
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dist_specdec.cache.kv import KvCache
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Plan, StoredTensor
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.registry import DRAFTERS
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.interface import Kernels, Pass
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.encoder_decoder.model import Encoder
from dist_specdec.models.registry import ARCHITECTURES
from dist_specdec.notices import announced_if_slow
from dist_specdec.parallel.group import Group, form_groups
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.fitting import await_memory, fit
from dist_specdec.rank.graphs import Graphs
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.verifier import Verifier
from dist_specdec.rank.warmup import warm_up_steps
from dist_specdec.results import RankInfo

Progress = Callable[[float], None]
# How often freed memory is returned during a load: enough to precede each of the largest tensors.
_TRIMS = 32


def choose_device(wanted: str, local_rank: int = 0) -> torch.device:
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
    """A restart would only run out again."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"the weights and KV do not fit; lower kv_cache_memory or raise tp: {error}"
        ) from None


class Rank:
    """The plans share their target and placement, and differ only in their drafts."""

    @torch.inference_mode()
    @_explaining_lack_of_memory()
    def __init__(
        self,
        plan: Plan,
        rank: int,
        device: torch.device,
        store: dist.Store | None,
        progress: Progress,
    ) -> None:
        placement = plan.placement
        members = [placement.world, placement.target, placement.draft]
        await_memory(plan, rank, device, partial(progress, 0.0))  # NCCL needs some too
        groups = form_groups(store, rank, members, device, plan.options.step_timeout)
        plan = fit(plan, groups[placement.world], device)
        checkpoints = [plan.target] * (rank in placement.target)
        checkpoints += [
            p.draft.checkpoint for p in plan.variants if p.draft and rank in placement.draft
        ]
        on_read = _counter(checkpoints, progress)
        shards = []
        packed: dict[Hashable, Any] = {}

        def shard(checkpoint: Checkpoint, group: Group, quantize: bool = False) -> Shard:
            dtype = getattr(torch, plan.dtype)
            kernels = choose_kernels(plan.options, checkpoint.shape, device, dtype)
            weights = Weights(checkpoint, device, on_read)
            replayable = partial(_replayable, plan.options, checkpoint.shape, kernels, group)
            shards.append(Shard(kernels, group, weights, replayable, quantize, packed))
            return shards[-1]

        self._runners = [Runner(each, device, groups) for each in plan.variants]
        if rank in placement.target:
            shape, own = plan.target.shape, shard(plan.target, groups[placement.target])
            model = ARCHITECTURES[shape.architecture](own, shape)
            for runner in self._runners:
                runner.caches.append(KvCache(runner.plan, False, own.kernels, own.group))
                runner.verifier = Verifier(runner.plan, model, runner.caches[-1])
                _add_encoder(runner, own, shape, draft=False)
        for runner in self._runners:
            if (draft := runner.plan.draft) and rank in placement.draft:
                quantize = draft.settings.quantize == "auto"
                own = shard(draft.checkpoint, groups[placement.draft], quantize)
                lent = runner.caches[0].layers if runner.caches else []
                runner.caches.append(KvCache(runner.plan, True, own.kernels, own.group, lent))
                build = DRAFTERS[draft.method]
                runner.drafter = build(own, draft, runner.caches[-1], plan.target.shape.vocab)
                _add_encoder(runner, own, draft.checkpoint.shape, draft=True)
        self._runner = self._runners[0]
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
            kernels=shards[0].kernels.name,
            threads=torch.get_num_threads(),
            weight_bytes=shards[0].kernels.weight_bytes,
            kv_cache_memory=plan.options.kv_cache_memory,
        )

    @torch.inference_mode()
    def warm_up(self) -> None:
        for runner in self._runners:
            for step in warm_up_steps(runner.plan):
                runner.step(step)

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        return self._runner.step(step)

    def use_variant(self, index: int) -> None:
        self._runner = self._runners[index]


def _add_encoder(runner: Runner, shard: Shard, shape: ModelShape, draft: bool) -> None:
    """For the model whose cache is the runner's newest, if it has one."""
    if shape.encoder:
        each_pass = shard.kernels.weight_bytes
        encoder = Encoder(shard, shape, runner.caches[-1], runner.plan.target.shape.vocab)
        shard.kernels.weight_bytes = each_pass  # a round reads none of the encoder's
        runner.encodings.append(Encoding(encoder, draft, runner.plan.options.max_batch_tokens))


def _replayable(
    options: Options, shape: ModelShape, kernels: Kernels, group: Group, run: Pass
) -> Pass:
    if not (options.graphs and shape.replayable):
        return run
    if kernels.capturable:
        return Graphs(run, spare_slot=options.max_batch + 1)
    return kernels.replayable(run, group)


def _return_freed_memory() -> None:
    """glibc keeps the buffers that packing has freed, which can add half to a rank's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _counter(checkpoints: list[Checkpoint], progress: Progress) -> Callable[[StoredTensor], None]:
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

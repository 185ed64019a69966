"""Building a rank from a plan: its process groups, its shards of each model, and its runner."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.errors import ConfigError
from dist_specdec.notices import announced_if_slow
from dist_specdec.parallel.group import Group, form_groups
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.fitting import await_memory, fit
from dist_specdec.rank.forcing import ForcingRunner
from dist_specdec.rank.models import Loader, Progress, return_freed_memory
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.self_check import checked_options
from dist_specdec.rank.warmup import warm_up
from dist_specdec.results import RankInfo

RunnerFactory = Callable[[Plan, torch.device], Runner]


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


def _checked(plan: Plan, groups: dict[range, Group], device: torch.device) -> Plan:
    """The plan, without whatever fails its check on these GPUs: kernels, graphs or peer memory."""
    with announced_if_slow("Compiling and checking the GPU kernels"):
        checked = checked_options(plan, groups, device)
    working = {"kernels": checked.kernels, "graphs": checked.graphs}
    first, *others = (
        replace(v, options=v.options.model_copy(update=working)) for v in plan.variants
    )
    return replace(first, alternatives=tuple(others))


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
        exact = plan.options.exact
        groups = form_groups(store, rank, members, device, plan.options.step_timeout, exact)
        if device.type == "cuda":
            plan = _checked(plan, groups, device)
        fitted = fit(plan, groups[placement.world], device)
        loader = Loader(fitted, rank, groups, device, progress)
        loader.load_target()
        if device.type == "cuda" and plan.options.kv_cache_memory is None:
            # The allocator rounds small tensors up, which costs a model with experts gigabytes.
            loaded = weight_bytes(plan, rank, draft=False)
            fitted = fit(plan, groups[placement.world], device, loaded)
        plan = fitted

        make_runner = make_runner or (ForcingRunner if plan.teacher_forcing else Runner)
        self._runners = [make_runner(variant, device) for variant in plan.variants]
        self._runner = self._runners[0]
        for runner in self._runners:
            loader.equip(runner)
        return_freed_memory()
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
            warm_up(runner)

"""Building a rank from a plan: its process groups, its shards of each model, and its runner."""

import gc
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.errors import ConfigError, Error
from dist_specdec.notices import announced_if_slow
from dist_specdec.parallel.abort import Abort
from dist_specdec.parallel.group import LOADING_S, Group, form_groups
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.balancer import Balancer
from dist_specdec.rank.fitting import await_memory, bytes_held, fit
from dist_specdec.rank.forcing import ForcingRunner
from dist_specdec.rank.models import Loader, Progress, Resident, return_freed_memory
from dist_specdec.rank.proof import with_proof
from dist_specdec.rank.room import can_keep_old_weights
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.self_check import checked_options
from dist_specdec.rank.warmup import warm_up
from dist_specdec.results import RankInfo

log = logging.getLogger(__name__)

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

    Making one loads the weights, but for those that are `resident` from an earlier rank of this
    process. All ranks do that at once, since they form groups on the way, which `abort` dissolves.

    Other weights replace them in two steps, `stage_weights` and `switch_weights`, so that no rank
    gives up the old ones until all have read the new.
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
        resident: Resident | None = None,
        abort: Abort | None = None,
    ) -> None:
        placement = plan.placement
        members = [placement.world, placement.target, placement.draft]
        resident = self._resident = resident or Resident()
        if resident.pass_bytes is None:  # half a load saves no time, since a new rank reads it all
            resident.clear()
        resident.keep_only(plan)
        if not resident.weights:
            await_memory(plan, rank, device, partial(progress, 0.0))  # NCCL needs some too
        timeout = plan.options.step_timeout
        groups = form_groups(store, rank, members, device, timeout, plan.options.exact, abort)
        if device.type == "cuda":
            plan = _checked(plan, groups, device)
            backends = {kernels.name for kernels in resident.kernels.values()}
            if plan.options.kernels == "torch" and backends - {"torch"}:
                resident.clear()  # the kernels that passed the last check have failed this one
        held = bytes_held(plan, rank, resident.tensors)
        fitted = fit(plan, groups[placement.world], device, held)
        self._groups = groups
        self._device = device
        self._make_loader = partial(
            Loader,
            rank=rank,
            groups=groups,
            device=device,
            progress=progress,
            resident=self._resident,
        )
        loader = self._make_loader(fitted)
        loader.load_target()
        if device.type == "cuda" and plan.options.kv_cache_memory is None:
            # The allocator rounds small tensors up, which costs a model with experts gigabytes.
            loaded = max(held, weight_bytes(plan, rank, draft=False))
            fitted = fit(plan, groups[placement.world], device, loaded)
        plan = self._plan = self._staged = fitted

        self._make_runner = make_runner or (ForcingRunner if plan.teacher_forcing else Runner)
        self._runners: list[Runner] = []  # by variant; none while an update is staged
        self._variant = 0
        self._balancer: Balancer | None = None  # of the target that the runners share
        self._build_runners(loader)
        if resident.pass_bytes is None:
            resident.pass_bytes = round(loader.shards[0].bytes_per_pass)
        info = RankInfo(
            rank=rank,
            role=placement.role(rank),
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(device),
            kernels=loader.shards[0].kernels.name,
            threads=torch.get_num_threads(),
            weight_bytes=resident.pass_bytes,
            kv_cache_memory=plan.options.kv_cache_memory,
        )
        self.info = with_proof(info, plan, resident.checksums)

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        result = self._runners[self._variant].step(step)
        if self._balancer:
            self._balancer.after(step, result)
        return result

    def use_variant(self, index: int) -> None:
        """Run later steps under this one of `Plan.variants`."""
        self._variant = index

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile kernels and capture graphs now, so that no request waits for that."""
        for runner in self._runners:
            warm_up(runner)

    @torch.inference_mode()
    def stage_weights(self, served: Plan, updated: Plan) -> Error | None:
        """Read the weights that `updated` has and `served` has not. Returns why not, if it cannot.

        All ranks call this together, and then `switch_weights` before any step. The runners go
        first: their KV makes room, and their recordings hold the old weights' addresses.
        """
        staged = self._staged = _own_version(self._plan, served, updated)
        world = self._groups[staged.placement.world]
        try:
            keeps_old = can_keep_old_weights(self._plan, staged, world, self._device)
        except Error as refusal:
            return refusal
        self._runners = []
        self._balancer = None
        if not keeps_old:
            self._resident.keep_only(staged)
        _collect_garbage()
        try:
            self._make_loader(staged).read_weights()
        except Exception as error:  # whatever it is, the old weights can still serve
            log.debug("Rank %d could not read the new weights", world.rank, exc_info=True)
            # A new error, since the traceback of this one holds what has been read.
            problem = f"rank {world.rank} could not load the new weights"
            if isinstance(error, Error):
                return type(error)(f"{problem}: {error}")
            return ConfigError(f"{problem}: {error!r}")
        return None

    @torch.inference_mode()
    @_explaining_lack_of_memory()
    def switch_weights(self, to_staged: bool) -> None:
        """Serve the staged weights, or else the old ones, and drop the others. The KV is lost.

        This reads no file, unless it goes back to old weights for which there was no room.
        """
        if self._runners:  # the update was refused before anything was given up
            return
        if to_staged:
            self._plan = self._staged
        self._resident.keep_only(self._plan)
        _collect_garbage()
        if self._device.type == "cuda":  # the first to be done waits for the last in a collective
            self._set_timeout(LOADING_S)
        loader = self._make_loader(self._plan)
        loader.load_target()
        self._build_runners(loader)
        self.info = with_proof(self.info, self._plan, self._resident.checksums)

    def _build_runners(self, loader: Loader) -> None:
        """Make a runner for each variant, around the target that `loader` has loaded."""
        self._runners = [self._make_runner(each, self._device) for each in self._plan.variants]
        for runner in self._runners:
            loader.equip(runner)
        return_freed_memory()
        if self._device.type == "cuda":
            with announced_if_slow("Compiling the GPU kernels and capturing graphs"):
                self.warm_up()
            self._set_timeout(self._plan.options.step_timeout)
        if self._plan.options.expert_parallel > 1 and self._plan.placement.target in self._groups:
            target = loader.shards[0]
            self._balancer = Balancer(target.routed, target.group)

    def _set_timeout(self, seconds: float) -> None:
        for group in self._groups.values():
            group.set_timeout(seconds)


def _own_version(own: Plan, served: Plan, updated: Plan) -> Plan:
    """A rank's plan, updated as the driver's has been from `served`.

    Under torchrun each host planned with its own copy of the files, so the tensors that stay must
    be named as this rank knows them.
    """
    known_as = served.target.paired_with(own.target)
    if served.draft and own.draft:
        known_as |= served.draft.checkpoint.paired_with(own.draft.checkpoint)
    draft = updated.draft and updated.draft.substituting(known_as)
    return replace(own, target=updated.target.substituting(known_as), draft=draft)


def _collect_garbage() -> None:
    """Free dropped models, caches and graphs now. They refer to each other in cycles."""
    gc.collect()
    torch.cuda.empty_cache()

"""Loading one rank's shards of the target and the drafter, and joining them into a round."""

import ctypes
import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.pool import RankPool
from dist_specdec.cache.slots import SlotState
from dist_specdec.cache.taps import TapBuffer
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.caches import SPARE_SLOTS
from dist_specdec.config.plan import Checkpoint, Draft, Plan
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.drafters.interface import Drafter, DrafterSetup
from dist_specdec.drafters.registry import METHODS
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.models.registry import FAMILIES
from dist_specdec.parallel.group import Group
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.recording import RecordedRounds, Recorder
from dist_specdec.rank.relay import Relay
from dist_specdec.rank.round import Round
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.verifier import Verifier
from dist_specdec.rank.warmup import most_rows

Progress = Callable[[float], None]
# How often freed memory is returned during a load: enough to precede each of the largest tensors.
_TRIMS = 32
# The largest pass of a drafter that is captured. A larger one hides its few launches by itself.
_MOST_DRAFT_ROWS = 256


class Loader:
    """Reads one rank's shards, and gives its runners their models, caches and rounds."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        groups: dict[range, Group],
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._plan = plan
        self._rank = rank
        self._groups = groups
        self._device = device
        self._packed: dict[Hashable, Any] = {}
        self._kernels: dict[str, Kernels] = {}  # by name; a recording is of one backend's calls
        self._recorder = Recorder(plan.options, device)
        self._waited = np.zeros(1)
        for group in groups.values():  # a round reads one figure for all of its collectives
            group.seconds = self._waited
        self.shards: list[Shard] = []  # the target's first, if this rank holds it
        checkpoints = [plan.target] if rank in plan.placement.target else []
        if rank in plan.placement.draft:
            checkpoints += [variant.draft.checkpoint for variant in plan.variants if variant.draft]
        self._on_read = _counter(checkpoints, progress)

    def equip(self, runner: Runner) -> None:
        """Load what this rank holds of the runner's plan. All ranks call this alike."""
        plan, placement = runner.plan, runner.plan.placement
        slots = plan.options.max_batch + SPARE_SLOTS
        # The target is read first, so that the pool does not stand in the way of its temporaries.
        shards = [self._target.shard] if self._rank in placement.target else []
        draft = plan.draft if self._rank in placement.draft else None
        if draft:
            group = self._groups[placement.draft]
            shards.append(self._shard(draft.checkpoint, group, draft.quantize, _MOST_DRAFT_ROWS))
        kernels = shards[0].kernels if shards else self._kernels_for(plan.target)
        runner.state = SlotState(slots, plan.target.shape.vocab, self._device)
        runner.pool = RankPool(plan, self._rank, kernels)

        verifier = drafter = taps = None
        if self._rank in placement.target:
            verifier = self._verifier(runner)
        if draft:
            taps = TapBuffer(shards[-1].kernels, slots, len(draft.taps) * plan.target.shape.hidden)
            drafter = self._drafter(runner, draft, shards[-1], taps)

        world = self._groups[placement.world]
        relay = Relay(plan, kernels, world)
        tallies = runner.state.tallies
        runner.round = Round(kernels, drafter, verifier, relay, taps, tallies, self._waited)
        if self._records_rounds(kernels, shards, world):
            runner.recorded = RecordedRounds(
                runner.round, self._recorder, world, plan.options.max_batch
            )

    @cached_property
    def _target(self) -> Decoder:
        """One copy of the target serves all runners."""
        plan = self._plan
        rows = max(map(most_rows, plan.variants))
        shard = self._shard(plan.target, self._groups[plan.placement.target], False, rows)
        return FAMILIES[plan.target.shape.architecture].model_class()(shard, plan.target.shape)

    def _verifier(self, runner: Runner) -> Verifier:
        model, shape = self._target, self._plan.target.shape
        cache = KvCache(runner.plan, runner.pool, False, model.shard.kernels, model.shard.group)
        runner.caches.append(cache)
        if shape.encoder:
            runner.encodings.append(Encoding(runner.plan, model.shard, shape, cache, draft=False))
        sampler = runner.target_sampler(model.shard, model.vocabulary, runner.state)
        return Verifier(runner.plan, model, cache, sampler)

    def _drafter(self, runner: Runner, draft: Draft, shard: Shard, taps: TapBuffer) -> Drafter:
        target_layers = runner.caches[0].layers if runner.caches else []
        cache = KvCache(runner.plan, runner.pool, True, shard.kernels, shard.group, target_layers)
        runner.caches.append(cache)
        vocab = self._plan.target.shape.vocab
        setup = DrafterSetup(shard, draft, cache, taps, runner.state, vocab, runner.draft_sampler)
        drafter: Drafter = METHODS[draft.method].drafter_factory()(setup)
        if (shape := draft.checkpoint.shape).encoder:
            runner.encodings.append(Encoding(runner.plan, shard, shape, cache, draft=True))
        return drafter

    def _shard(self, checkpoint: Checkpoint, group: Group, quantize: bool, rows: int) -> Shard:
        """A shard with no layers yet, whose passes are captured up to so many `rows`."""
        options = self._plan.options
        kernels = self._kernels_for(checkpoint)
        weights = Weights(checkpoint, self._device, self._on_read)
        recorder = self._recorder.of_passes(kernels, group, rows) if options.graphs else None
        shard = Shard(kernels, group, weights, recorder, quantize, self._packed, options.exact)
        self.shards.append(shard)
        return shard

    def _kernels_for(self, checkpoint: Checkpoint) -> Kernels:
        dtype = getattr(torch, self._plan.dtype)
        kernels = choose_kernels(self._plan.options, checkpoint.shape, self._device, dtype)
        return self._kernels.setdefault(kernels.name, kernels)

    def _records_rounds(self, kernels: Kernels, shards: list[Shard], world: Group) -> bool:
        """Whether a round of these shards can be recorded whole."""
        able = self._plan.options.graphs and all(
            shard.kernels is kernels and shard.recorder and shard.allows_recorded_rounds
            for shard in shards
        )
        if self._device.type == "cpu":
            return able and bool(kernels.capturable or kernels.recorder(world))
        # Graphs are padded, and the ranks' collectives must agree in size.
        return world.all_agree(able and kernels.capturable, self._device)


def return_freed_memory() -> None:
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
            return_freed_memory()
        progress(min(1.0, done / total))

    return on_read

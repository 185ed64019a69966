"""Loading one rank's shards of the target and the drafter, and joining them into a round."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.pool import RankPool
from dist_specdec.cache.slots import SlotState
from dist_specdec.cache.taps import TapBuffer
from dist_specdec.checkpoint.checksums import Checksums
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.caches import SPARE_SLOTS, padding_slot
from dist_specdec.config.plan import Checkpoint, Draft, Plan
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.drafters.interface import Drafter, DrafterSetup
from dist_specdec.drafters.registry import METHODS
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.attention_group import AttentionGroup
from dist_specdec.layers.shard import Shard, WeightKey
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.models.registry import FAMILIES
from dist_specdec.parallel.group import Group
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.recording import CapturedRounds, NativeRounds, RecordedRounds, Recorder
from dist_specdec.rank.relay import Relay
from dist_specdec.rank.round import Round
from dist_specdec.rank.runner import Runner
from dist_specdec.rank.verifier import Verifier
from dist_specdec.rank.warmup import warmed_rows

Progress = Callable[[float], None]
# How often freed memory is returned during a load: enough to precede each of the largest tensors.
_TRIMS = 32
_LEAST_BETWEEN_TRIMS = 1 << 22  # values read. A trim walks the whole heap, however little is free
# Passes of up to so many rows may be captured at their first use. Larger ones take much memory, so
# only the target's are, and only at the sizes that the warm-up reaches.
_SMALL_PASS_ROWS = 256


@dataclass
class Resident:
    """The weights in a rank's memory, and the kernels that packed them. Models are built on these.

    A weight is known by the save that it came from, so old and new ones can lie side by side.
    """

    weights: dict[WeightKey, Any] = field(default_factory=dict)
    kernels: dict[ModelShape, Kernels] = field(default_factory=dict)  # by the model that uses them
    checksums: Checksums = field(default_factory=Checksums)  # of the bytes read for the weights
    pass_bytes: int | None = None  # `RankInfo.weight_bytes`, counted as the first load reads them

    def keep_only(self, plan: Plan) -> None:
        """Let go of the weights that this plan has no use for."""
        used = set().union(*(variant.stored_tensors for variant in plan.variants))
        for key in [key for key in self.weights if not used.issuperset(key.tensors)]:
            del self.weights[key]
        self.checksums.keep_only(used)

    def clear(self) -> None:
        self.weights.clear()
        self.kernels.clear()
        self.checksums.keep_only(())
        self.pass_bytes = None

    @property
    def tensors(self) -> set[StoredTensor]:
        """The stored tensors of which this rank holds its part."""
        return {tensor for key in self.weights for tensor in key.tensors}


class Loader:
    """Gives one rank's runners their models, caches and rounds. It reads what is not `resident`."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        groups: dict[range, Group],
        device: torch.device,
        progress: Progress,
        resident: Resident,
    ) -> None:
        self._plan = plan
        self._rank = rank
        self._groups = groups
        self._device = device
        self._resident = resident
        self._recorder = Recorder(plan.options, device)
        self._target: Decoder | None = None
        self._attention_group = None
        if plan.options.attention_dp > 1 and rank in plan.placement.target:
            self._attention_group = AttentionGroup(plan.options, rank, device)
        self._waited = np.zeros(1)
        for group in groups.values():  # a round reads one figure for all of its collectives
            group.seconds = self._waited
        self.shards: list[Shard] = []  # the target's first, if this rank holds it
        self._on_read = _counter(_tensors_to_read(plan, rank), progress)

    def load_target(self) -> None:
        """Read this rank's shard of the target, if it has one. That copy serves all runners."""
        plan, shape = self._plan, self._plan.target.shape
        if self._rank in plan.placement.target:
            rows = max(_SMALL_PASS_ROWS, *map(warmed_rows, plan.variants))
            shard = self._shard(plan.target, self._groups[plan.placement.target], False, rows)
            self._target = FAMILIES[shape.architecture].model_class()(shard, shape)

    def equip(self, runner: Runner) -> None:
        """Add the runner's drafter and caches, and make its round. All ranks call this alike."""
        shards = self._assemble(runner)
        world = self._groups[runner.plan.placement.world]
        runner.recorded = self._recorded(runner.round, shards, world)

    def read_weights(self) -> None:
        """Make all of the plan's weights resident, with no collective and next to no KV memory.

        Layers read their weights as they are built, so this builds a runner and drops it.
        """
        no_blocks = tuple(replace(pool, blocks=0) for pool in self._plan.kv_pools)
        self.load_target()
        self._assemble(Runner(replace(self._plan, kv_pools=no_blocks), self._device))

    def _assemble(self, runner: Runner) -> list[Shard]:
        """Give the runner all but its recordings, and return the shards that its round runs."""
        plan, placement = runner.plan, runner.plan.placement
        slots = plan.options.max_batch + SPARE_SLOTS
        shards = [self._target.shard] if self._target else []
        draft = plan.draft if self._rank in placement.draft else None
        if draft:
            group = self._groups[placement.draft]
            shards.append(self._shard(draft.checkpoint, group, draft.quantize, _SMALL_PASS_ROWS))
        kernels = shards[0].kernels if shards else self._kernels_for(plan.target)
        runner.state = SlotState(slots, plan.target.shape.vocab, self._device)
        runner.pool = RankPool(plan, self._rank, kernels)
        runner.attention_group = self._attention_group

        verifier = drafter = taps = None
        if self._target:
            verifier = self._verifier(runner, self._target)
        if draft:
            taps = TapBuffer(shards[-1].kernels, slots, len(draft.taps) * plan.target.shape.hidden)
            drafter = self._drafter(runner, draft, shards[-1], taps)

        relay = Relay(plan, kernels, self._groups[placement.world])
        tallies = runner.state.tallies
        runner.round = Round(kernels, drafter, verifier, relay, taps, tallies, self._waited)
        return shards

    def _verifier(self, runner: Runner, model: Decoder) -> Verifier:
        shape = self._plan.target.shape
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
        drafts = checkpoint is not self._plan.target
        weights = Weights(checkpoint, self._device, self._on_read, self._resident.checksums, drafts)
        recorder = self._recorder.of_passes(kernels, group, rows) if options.graphs else None
        loaded = self._resident.weights
        shard = Shard(kernels, group, weights, recorder, quantize, loaded, options.exact)
        shard.padding_slot = padding_slot(options.max_batch)
        if self._plan.attention_groups(drafts) > 1:
            shard.attention_group = self._attention_group
        self.shards.append(shard)
        return shard

    def _kernels_for(self, checkpoint: Checkpoint) -> Kernels:
        """A model's kernels. Models on one backend share them: a recording is of one's calls."""
        known, shape = self._resident.kernels, checkpoint.shape
        if shape not in known:
            dtype = getattr(torch, self._plan.dtype)
            chosen = choose_kernels(self._plan.options, shape, self._device, dtype)
            known[shape] = next((k for k in known.values() if k.name == chosen.name), chosen)
        return known[shape]

    def _recorded(self, round_: Round, shards: list[Shard], world: Group) -> RecordedRounds | None:
        """What records the round of these shards whole, if anything can."""
        kernels, options = round_.kernels, self._plan.options
        able = options.graphs and all(
            shard.kernels is kernels and shard.recorder and shard.allows_recorded_rounds
            for shard in shards
        )
        captures = able and kernels.capturable
        if self._device.type != "cpu":  # graphs are padded, and collectives must agree in size
            captures = world.all_agree(captures, self._device)
        if captures:
            return CapturedRounds(round_, self._recorder, self._plan)
        record = kernels.recorder(world) if able else None
        return NativeRounds(round_, self._recorder, record) if record else None


def return_freed_memory() -> None:
    """Hand freed memory back: glibc keeps packing's buffers, which can be a third of a rank."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _tensors_to_read(plan: Plan, rank: int) -> set[StoredTensor]:
    """The tensors of the target and of all drafters of which a rank holds a part."""
    models = [(plan.target, plan.placement.target)]
    models += [
        (each.draft.checkpoint, each.placement.draft) for each in plan.variants if each.draft
    ]
    tensors: set[StoredTensor] = set()
    for checkpoint, ranks in models:
        if rank in ranks:
            tensors |= checkpoint.read_by(ranks.index(rank), len(ranks))
    return tensors


def _counter(tensors: set[StoredTensor], progress: Progress) -> Callable[[StoredTensor], None]:
    """A callback for each tensor read, which reports progress and returns freed memory."""
    total = sum(math.prod(tensor.shape) for tensor in tensors)
    between_trims = max(total // _TRIMS, _LEAST_BETWEEN_TRIMS)
    done = 0

    def on_read(tensor: StoredTensor) -> None:
        nonlocal done
        before, done = done, done + math.prod(tensor.shape)
        if before // between_trims != done // between_trims:
            return_freed_memory()
        progress(min(1.0, done / total))

    return on_read

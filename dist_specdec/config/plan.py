"""The plan of an engine: its models, who holds what, and the sizes of its caches."""

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from dist_specdec.config.caches import CacheGroup
from dist_specdec.config.options import MAX_CHAIN, MAX_TREE, Options
from dist_specdec.config.pools import KvPool
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import Placement
from dist_specdec.config.tensors import Manifest, StoredTensor

SettingsT = TypeVar("SettingsT")

# A tap is a hidden state of the target that a drafter reads. Tap k is the input of layer k.
FINAL = -1  # the tap for the target's last state, after its final norm
# The most rows of taps that may wait for a resting drafter, per sequence. They take memory on the
# ranks, so at this lag the drafter reads them without proposing.
MAX_LAG = 64
TAP_ROWS = MAX_LAG + 1 + MAX_CHAIN  # that a rank keeps for each slot: those, and one more round's
SAMPLED_AT_ONCE = 128  # rows; more take turns, since a row of logits may be a megabyte


class AlikeTensors(NamedTuple):
    """Tensors that are specified and stored alike, and so take the same room on every rank."""

    first: str  # the name of one
    number: int


class Edition(NamedTuple):
    """Which of an engine's weights a plan has. Of two editions, the greater is the newer."""

    updates: int = 0  # since the engine started
    tag: str = ""  # random, since two replicas may be updated at once with different weights


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights on disk, checked against its shape and under the names that layers use."""

    shape: ModelShape
    tensors: dict[str, StoredTensor]
    manifest: Manifest  # how each of those tensors is split
    stop_ids: frozenset[int] = frozenset()
    required_bos: int | None = None  # set if the model needs one whatever its tokenizer does
    chat_template: str | None = None  # for when the tokenizer's folder has none
    has_drafter: bool = False  # its files also hold modules for multi-token prediction
    tied_copy: StoredTensor | None = None  # a stored head that equals the embedding; never loaded
    base_dtype: str | None = None  # of its embedding before an adapter or `quantize` changes that

    def substituting(self, substitutes: Mapping[StoredTensor, StoredTensor]) -> "Checkpoint":
        """This checkpoint, with the substitute of each tensor that has one."""
        tensors = {name: substitutes.get(each, each) for name, each in self.tensors.items()}
        return replace(self, tensors=tensors)

    def paired_with(self, other: "Checkpoint") -> dict[StoredTensor, StoredTensor]:
        """For each of its tensors, the one of the same name in a checkpoint of the same shape."""
        return {tensor: other.tensors[name] for name, tensor in self.tensors.items()}

    def read_by(self, rank: int, size: int) -> set[StoredTensor]:
        """The tensors of which one of `size` ranks holds a part."""
        specs = {self.manifest[name] for name, _ in self.alike_tensors}
        held = {spec for spec in specs if spec.held_share(rank, size)}
        return {tensor for name, tensor in self.tensors.items() if self.manifest[name] in held}

    @cached_property
    def alike_tensors(self) -> list[AlikeTensors]:
        """The tensors by kind, for sums over ranks: a model's experts come by the thousand."""
        kinds: defaultdict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in self.tensors.items():
            group = tensor.quantization and tensor.quantization.group
            kinds[self.manifest[name], tensor.dtype, tensor.nbytes, group].append(name)
        return [AlikeTensors(names[0], len(names)) for names in kinds.values()]


@dataclass(frozen=True)
class Draft(Generic[SettingsT]):
    """A drafter as the driver and the ranks know it: its weights, and how it uses its KV cache.

    Its method's `config.py` makes one. Nothing outside that folder asks which method it is.
    """

    method: str
    checkpoint: Checkpoint
    settings: SettingsT  # read by this method's own drafter alone
    quantize: bool = False  # the kernels may keep its bf16 matrices in 8 bits
    suggested_chain: int = 3  # drafts a round, until `chain: auto` has measured something
    longest_chain: int = MAX_CHAIN
    flat_cost: bool = False  # a long chain takes it about as long as a short one
    gives_choices: bool = True  # it grows drafts through a `Grower`, and so can search
    held_logits: int = 0  # that it keeps for each sequence while it proposes, over all its ranks

    # What it reads.
    taps: tuple[int, ...] = ()  # target layers whose input states it reads, in this order
    lookahead: int = 0  # its row t reads token t + lookahead
    needs_every_tap: bool = False  # it keeps no pages, so a cached prefix would leave it a gap
    newest_tap_only: bool = False  # it never reads a prompt's earlier rows, so they may be left out

    # What proposing does to its KV cache. The driver's `DraftCursor` acts on these.
    keeps_drafts: bool = False  # the rows of accepted drafts are right as they stand
    block: int = 0  # if set, proposing writes this many rows whatever the chain
    # Its last so many rows read drafts, so it writes them again when it next catches up. It then
    # writes nothing past them, and a finished row t has read token t + lookahead + rewrites.
    rewrites: int = 0

    # For `check`: how the checkpoint was read, in words, and other plausible readings of it, each
    # with the draft options that select it.
    wiring: dict[str, str] = field(default_factory=dict)
    rewirings: dict[str, dict[str, Any]] = field(default_factory=dict)

    def substituting(self, substitutes: Mapping[StoredTensor, StoredTensor]) -> "Draft[SettingsT]":
        return replace(self, checkpoint=self.checkpoint.substituting(substitutes))

    @property
    def reads_target(self) -> bool:
        """Whether it reads the target's hidden states, so that only a target pass can feed it."""
        return bool(self.taps)

    def passes(self, chain: int) -> int:
        """What proposing `chain` drafts costs, in passes of the drafter."""
        return min(chain, 1) if self.flat_cost else chain

    def scratch(self, chain: int, width: int = 1) -> int:
        """The rows that proposing writes past the committed ones. The last depth is never fed."""
        if not chain or self.rewrites:
            return 0
        return self.block or (chain - 1) * self.rows_a_pass(width)

    def rows_a_pass(self, width: int) -> int:
        """What a tree's width multiplies the rows of its passes by."""
        return 1 if self.flat_cost else width


@dataclass(frozen=True)
class SuffixMatching:
    """The shortest suffix matches whose continuations the driver may propose as drafts."""

    shortest: int = 1  # under `chain: auto`, which weighs each match's odds
    shortest_for_fixed_chain: int = 1


@dataclass(frozen=True)
class Plan:
    """An engine as it will run: the checked checkpoints, who holds what, and the KV pools' sizes.

    The planner makes it before any process starts. The driver and every rank get the same one.
    Two things may change after that. On GPUs, the KV pools grow to fill the memory that is free.
    And `update_weights` replaces the checkpoints, though `options` still name the first ones.
    """

    options: Options
    target: Checkpoint
    draft: Draft | None
    tokenizer_source: str  # an absolute folder, or a hub id with its `@commit`
    dtype: str
    placement: Placement
    cache_groups: tuple[CacheGroup, ...]  # of the target and of the drafter
    kv_pools: tuple[KvPool, ...]  # one, and another for a drafter that cannot share it
    max_seq_len: int
    draft_budget: int  # rows that the drafter may catch up on in one step
    # The tokenizer's files in the planner's hub cache. A host that sees them needs no download.
    tokenizer_files: tuple[Path, ...] = ()
    commits: dict[str, str] = field(default_factory=dict)  # each hub id's `id@commit`
    adapter_source: str | None = None  # the option `adapter`, in the form of `tokenizer_source`
    edition: Edition = field(default_factory=Edition)
    suffix: SuffixMatching | None = None  # set if suffix matches may be proposed
    teacher_forcing: bool = False  # for `check`: the ranks obey `Sampling.forced_tokens`
    # Plans with the same target and placement but other drafters, which the ranks load as well.
    # `bench` and `check` switch between them, and so compare drafters on one copy of the target.
    alternatives: tuple["Plan", ...] = ()

    def with_weights_of(self, other: "Plan") -> "Plan":
        """This plan with another's checkpoints. All that a runtime or a rank has settled stays."""
        return replace(
            self,
            target=other.target,
            draft=other.draft,
            edition=other.edition,
            adapter_source=other.adapter_source,
            tokenizer_source=other.tokenizer_source,
            tokenizer_files=other.tokenizer_files,
        )

    @property
    def stored_tensors(self) -> set[StoredTensor]:
        """The tensors of the target and of the drafter."""
        drafted = self.draft.checkpoint.tensors.values() if self.draft else ()
        return {*self.target.tensors.values(), *drafted}

    @property
    def variants(self) -> tuple["Plan", ...]:
        """This plan, and then its alternatives."""
        return self, *self.alternatives

    @property
    def tokenizer_location(self) -> str:
        """Where this host gets the tokenizer: the planner's folder if it is shared, or the hub."""
        files = self.tokenizer_files
        if files and all(map(os.path.isfile, files)):
            return os.path.commonpath([file.parent for file in files])
        return self.tokenizer_source

    def attention_groups(self, draft: bool) -> int:
        """The groups that the target's attention is divided among, or the drafter's."""
        return self.placement.attention_groups(self.options.attention_dp, draft)

    @property
    def speculates(self) -> bool:
        return bool(self.draft or self.suffix)

    @property
    def most_drafts(self) -> int:
        """The most drafts in one pass: a chain for each sequence, or trees of as many in all."""
        return max(self.options.max_batch * MAX_CHAIN, MAX_TREE)

    @property
    def most_nodes(self) -> int:
        """The most rows that sample in one pass, for which buffers and working memory are sized."""
        return self.options.max_batch + self.most_drafts

    @cached_property
    def draft_in_flight(self) -> int:
        """The most rows that the drafter may write for one sequence in a step."""
        groups = (group for group in self.cache_groups if group.draft and group.window)
        return min((group.in_flight for group in groups), default=self.max_seq_len)

    @property
    def searches(self) -> bool:
        """Whether the ranks can estimate each draft's chance, and choose drafts by that."""
        return bool(self.draft and self.draft.gives_choices and not self.teacher_forcing)

    @cached_property
    def why_no_trees(self) -> str | None:
        """What keeps this engine's drafts from branching, if anything does."""
        if self.draft is None:
            return "a tree needs a drafter; set draft"
        if not self.searches:
            return f"this drafter (method {self.draft.method!r}) proposes only chains"
        for role, shape in ("target", self.target.shape), ("drafter", self.draft.checkpoint.shape):
            if shape.mamba or shape.encoder:
                return f"the {role} has Mamba layers or an encoder, which cannot branch"
        return None

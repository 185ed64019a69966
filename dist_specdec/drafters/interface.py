"""What a rank asks of a drafter, and what it gives one to be built from."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.layout import Layout
from dist_specdec.cache.slots import SlotState
from dist_specdec.cache.taps import TapBuffer
from dist_specdec.config.plan import Draft, SettingsT
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.sampler import Sampler, SamplerFactory
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary

TablesT = TypeVar("TablesT")


class Drafter(Protocol[TablesT]):
    """Proposes tokens on a rank, in two halves: `prepare` on the host, and `propose` on the device.

    Together they catch up on each sequence's rows `[draft_start, draft_end)`, and draft `chain`
    tokens. No call tells of a rejection: the next `draft_start` just has it write over those rows.
    """

    def prepare(self, layout: Layout) -> TablesT | None:
        """The tables that `propose` needs, or None if it has nothing to do. Called in every step.

        They are named tuples of the layout's tables and batches. Rows that would not fit in them,
        such as a prompt's, are caught up on here and now.
        """

    def propose(self, tables: TablesT, tree: DraftTree) -> None:
        """Fill in the tree's drafts. The tables are on the device by now.

        This is recorded with the round, so the rules of `Shard.replayable` apply.
        """


@dataclass(frozen=True)
class DrafterSetup(Generic[SettingsT]):
    """What a `Drafter` is built from on one rank."""

    shard: Shard
    draft: Draft[SettingsT]
    cache: KvCache
    taps: TapBuffer  # each round fills it, if the drafter reads any
    state: SlotState
    target_vocab: int
    sampler_factory: SamplerFactory

    def sampler(self, vocabulary: Vocabulary) -> Sampler:
        """A sampler for the drafter's logits. It has the target's noise, so both often agree."""
        return self.sampler_factory(self.shard, vocabulary, self.state)

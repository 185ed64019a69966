"""What a rank asks of a drafter, and what it gives one to be built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import Sequences
from dist_specdec.config.plan import Draft, SettingsT
from dist_specdec.layers.sampler import Sampler, SamplerFactory
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work


class Drafter(Protocol):
    """Proposes tokens on a rank. Each step, the `Runner` calls `propose` and then `observe`.

    No call tells it of a rejection: the next `draft_start` just has it write over those rows.
    """

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        """Catch up on each sequence's rows `[draft_start, draft_end)`, and draft `chain` tokens.

        The result is int32: every sequence's drafts end to end, in the order of `work`.
        """

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        """Take the target's taps, `[rows, taps x hidden]`, for every row of the pass just run."""


@dataclass(frozen=True)
class DrafterSetup(Generic[SettingsT]):
    """What a `Drafter` is built from on one rank."""

    shard: Shard
    draft: Draft[SettingsT]
    cache: KvCache
    target_vocab: int
    sampler_factory: SamplerFactory

    def sampler(self, vocabulary: Vocabulary) -> Sampler:
        """A sampler for the drafter's logits. It has the target's noise, so both often agree."""
        return self.sampler_factory(self.shard, vocabulary, self.target_vocab)

"""Drafting a chain one token at a time, as draft models and EAGLE heads do."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dist_specdec.cache.sequence import Sequences
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch, take_rows
from dist_specdec.layers.sampler import SampledRow
from dist_specdec.layers.shard import Forward
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work


def behind(work: Sequence[Work]) -> list[Work]:
    """The sequences that the drafter has rows to catch up on.

    The longest chain comes first, so those still drafting at any depth are a prefix of the list.
    """
    return sorted((w for w in work if w.draft_end > w.draft_start), key=lambda w: -w.chain)


def chain_starts(lagging: Sequence[Work]) -> list[int]:
    """The newest row of each sequence with a chain, among the packed rows of `behind`'s result."""
    return [end - 1 for end in accumulate(w.draft_end - w.draft_start for w in lagging if w.chain)]


def rows_of(states: Sequence[Tensor], rows: list[int]) -> Sequence[Tensor]:
    """These rows of each state; nothing if there are no rows."""
    return [take_rows(state, rows) for state in states if rows]


class ChainDrafter:
    """The base of drafters that run one pass for each draft, feeding it the draft before.

    `forward(batch, *carried)` gives the output head's input, and then the states, if any, that a
    row carries to the next.
    """

    def __init__(self, setup: DrafterSetup, vocabulary: Vocabulary, forward: Forward) -> None:
        self._device = setup.shard.kernels.device
        self._lookahead = setup.draft.lookahead
        self._vocabulary = vocabulary
        self._sampler = setup.sampler(vocabulary)
        self._run = setup.shard.replayable(forward)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        pass

    def catch_up(self, work: Sequence[Work], batch: Batch, wanted: list[int]) -> Sequence[Tensor]:
        """Run committed rows. Gives the states of the `wanted` ones, from which chains start."""
        return rows_of(self._run(batch), wanted)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        active = behind(work)
        longest = active[0].chain if active else 0
        drafts = torch.empty(len(active), longest, dtype=torch.int32, device=self._device)
        if not active:
            return drafts.flatten()
        states = self.catch_up(active, self._committed(active, sequences), chain_starts(active))
        chains = dict(zip((w.slot for w in active), drafts, strict=True))
        for depth in range(longest):
            active = [w for w in active if w.chain > depth]
            if depth:
                runs = [(w.slot, w.draft_end + depth - 1, [0]) for w in active]
                batch = Batch.of_runs(runs, self._device)
                batch.tokens.copy_(drafts[: len(active), depth - 1])  # they never leave the device
                states = self._run(batch, *(state[: len(active)] for state in states[1:]))
            drafts[: len(active), depth] = self._sampler.sample(
                self._vocabulary.logits(states[0]),
                [SampledRow(sequences[w.slot], depth, chains[w.slot]) for w in active],
            )
        if len(drafts) == 1 or not longest:
            return drafts.flatten()
        return torch.cat([chains[w.slot][: w.chain] for w in work if w.chain])

    def _committed(self, work: Sequence[Work], sequences: Sequences) -> Batch:
        """The rows to catch up on."""
        runs = []
        for item in work:
            read = slice(item.draft_start + self._lookahead, item.draft_end + self._lookahead)
            runs.append((item.slot, item.draft_start, sequences[item.slot].tokens[read]))
        return Batch.of_runs(runs, self._device)

"""What a rank asks of a drafter, and the loop of those that draft a token at a time."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from dist_specdec.cache.sequence import SequenceState, pack_rows, take_rows
from dist_specdec.config.plan import Draft
from dist_specdec.kernels.interface import Pass
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work

Sequences = Mapping[int, SequenceState]  # by slot


class Drafter(Protocol):
    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        """Catch up on each `[draft_start, draft_end)`; give each `chain` ids, end to end, int32."""

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        """Take the target's taps, `[rows, taps x hidden]`, for every row of the pass just run."""


def behind(work: Sequence[Work]) -> list[Work]:
    """Those with rows to catch up on, longest chain first, so that the last to draft stay first."""
    return sorted((w for w in work if w.draft_end > w.draft_start), key=lambda w: -w.chain)


def chain_starts(lagging: Sequence[Work]) -> list[int]:
    """The newest row of each that has a chain, among the packed rows of what `behind` gave."""
    return [end - 1 for end in accumulate(w.draft_end - w.draft_start for w in lagging if w.chain)]


def rows_of(states: Sequence[Tensor], rows: list[int]) -> Sequence[Tensor]:
    return [take_rows(state, rows) for state in states if rows]


class ChainDrafter:
    """`run(*carried, data)` gives the head's input, then whatever a row carries to the next."""

    def __init__(
        self, shard: Shard, draft: Draft, vocabulary: Vocabulary, target_vocab: int, run: Pass
    ) -> None:
        self._device, self._lookahead = shard.kernels.device, draft.lookahead
        self._vocabulary, self._sampler = vocabulary, Sampler(shard, vocabulary, target_vocab)
        self._run = shard.replayable(run)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        pass

    def catch_up(self, work: Sequence[Work], data: Tensor, wanted: list[int]) -> Sequence[Tensor]:
        """Run committed rows. Gives the states of the `wanted` ones, from which chains start."""
        return rows_of(self._run(data), wanted)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        active = behind(work)
        longest = active[0].chain if active else 0
        table = torch.empty(len(active), longest, dtype=torch.int32, device=self._device)
        if not active:
            return table.flatten()
        shift = self._lookahead
        runs = [
            (
                w.slot,
                w.draft_start,
                sequences[w.slot].tokens[w.draft_start + shift : w.draft_end + shift],
            )
            for w in active
        ]
        states = self.catch_up(active, pack_rows(runs, self._device), chain_starts(active))
        chains = dict(zip((w.slot for w in active), table, strict=True))
        for depth in range(longest):
            active = [w for w in active if w.chain > depth]
            if depth:
                runs = [(w.slot, w.draft_end + depth - 1, [0]) for w in active]
                data = pack_rows(runs, self._device)
                data[0] = table[: len(active), depth - 1]
                states = self._run(*(state[: len(active)] for state in states[1:]), data)
            table[: len(active), depth] = self._sampler.sample(
                self._vocabulary.logits(states[0]),
                [Row(sequences[w.slot], depth, chains[w.slot]) for w in active],
            )
        if len(table) == 1 or not longest:
            return table.flatten()
        return torch.cat([chains[w.slot][: w.chain] for w in work if w.chain])

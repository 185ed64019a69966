"""What a rank asks of a drafter, and the loop of those that draft a token at a time."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from dist_specdec.cache.sequence import SequenceState, pack_rows, take_rows
from dist_specdec.kernels.interface import Pass
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work
from dist_specdec.spec.plan import Draft

Sequences = Mapping[int, SequenceState]  # by slot


class Drafter(Protocol):
    def propose(self, work: Sequence[Work], sequences: Sequences) -> list[list[int]]:
        """Catch up on each `[draft_start, draft_end)`, then give each its `chain` target ids."""

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        """Take the target's taps, `[rows, taps x hidden]`, for every row of the pass just run."""


class ChainDrafter:
    """`run(*carried, data)` gives the head's input, then whatever a row carries to the next."""

    def __init__(
        self, shard: Shard, draft: Draft, vocabulary: Vocabulary, target_vocab: int, run: Pass
    ) -> None:
        self._device, self._lookahead = shard.kernels.device, draft.lookahead
        self._vocabulary, self._sampler = vocabulary, Sampler(shard, vocabulary, target_vocab)
        self._run = shard.kernels.replayable(run, shard.group)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        pass

    def catch_up(self, work: Sequence[Work], data: Tensor) -> tuple[Tensor, ...]:
        """Run committed rows. The result is read only if some `work` has a chain."""
        return self._run(data)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> list[list[int]]:
        drafts: dict[int, list[int]] = {each.slot: [] for each in work}
        active = [each for each in work if each.draft_end > each.draft_start]
        if not active:
            return list(drafts.values())
        shift = self._lookahead
        runs = [
            (
                w.slot,
                w.draft_start,
                sequences[w.slot].tokens[w.draft_start + shift : w.draft_end + shift],
            )
            for w in active
        ]
        states = self.catch_up(active, pack_rows(runs, self._device))
        last_rows = [end - 1 for end in accumulate(len(tokens) for _, _, tokens in runs)]
        depth = 0
        while rows := [row for row, w in zip(last_rows, active, strict=True) if w.chain > depth]:
            active = [w for w in active if w.chain > depth]
            if depth:
                runs = [(w.slot, w.draft_end + depth - 1, drafts[w.slot][-1:]) for w in active]
                carried = (take_rows(state, rows) for state in states[1:])
                states = self._run(*carried, pack_rows(runs, self._device))
            else:
                states = tuple(take_rows(state, rows) for state in states)
            tokens = self._sampler.sample(
                self._vocabulary.logits(states[0]),
                [Row(sequences[w.slot], drafts[w.slot]) for w in active],
            )
            for w, token in zip(active, tokens, strict=True):
                drafts[w.slot].append(token)
            last_rows, depth = list(range(len(active))), depth + 1
        return list(drafts.values())

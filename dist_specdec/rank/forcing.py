"""Teacher forcing, for `dist-specdec check`. An engine that serves uses none of it.

The output is dictated (`Sampling.forced_tokens`), so every drafter meets the same text, and each
draft is scored on what the drafter would have said in its place.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dist_specdec.cache.sequence import SequenceState
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.sampler import SampledRow, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.runner import Runner

# By sequence and depth, `[2]`: the dictated token's log-probability, and 1 if it was chosen too.
Scores = dict[tuple[SequenceState, int], Tensor]


class ForcingSampler(Sampler):
    """A sampler that gives the dictated tokens, and notes in `scores` how likely they were."""

    def __init__(
        self, shard: Shard, vocabulary: Vocabulary, target_vocab: int, scores: Scores | None = None
    ) -> None:
        super().__init__(shard, vocabulary, target_vocab)
        self._scores = scores

    def sample(self, logits: Tensor, rows: Sequence[SampledRow]) -> Tensor:
        tokens = super().sample(logits, rows)
        if forced := [n for n, row in enumerate(rows) if row.sequence.sampling.forced_tokens]:
            at = upload(forced, tokens.device)
            rows = [rows[n] for n in forced]
            dictated = upload([_dictated(row) for row in rows], tokens.device)
            if self._scores is not None:
                scores = self._score(logits[at], dictated, chosen=tokens[at])
                self._scores.update(zip([(r.sequence, r.depth) for r in rows], scores, strict=True))
            tokens[at] = dictated
        return tokens

    def _score(self, logits: Tensor, dictated: Tensor, chosen: Tensor) -> Tensor:
        """`[rows, 2]`. A token that this vocabulary lacks has a log-probability of -inf."""
        only_dictated = logits.masked_fill(self._ids != dictated[:, None], -torch.inf)
        parts = torch.stack([only_dictated.amax(-1), logits.logsumexp(-1)])
        if self._group.size > 1:
            parts = self._group.all_gather(parts).logsumexp(0)
        return torch.stack([parts[0] - parts[1], (chosen == dictated).float()], 1)


def _dictated(row: SampledRow) -> int:
    return row.sequence.sampling.forced_tokens[row.position - row.sequence.prompt_len]


class ForcingRunner(Runner):
    """A runner whose target and drafter both follow the dictated text. It reports the scores."""

    def __init__(self, plan: Plan, device: torch.device, groups: dict[range, Group]) -> None:
        self._scores: Scores = {}
        scoring = partial(ForcingSampler, scores=self._scores)
        super().__init__(plan, device, groups, target_sampler=ForcingSampler, draft_sampler=scoring)

    def step(self, step: Step) -> StepResult:
        result = super().step(step)
        for index, work in enumerate(step.work):
            sequence = self.sequences[work.slot]
            if work.chain and sequence.sampling.forced_tokens:
                scores = self._of_chain(sequence, work.chain)
                if result.outcomes:  # a rank that only drafts has none
                    result.outcomes[index].scores = scores.tolist()
        self._scores.clear()
        return result

    def _of_chain(self, sequence: SequenceState, chain: int) -> Tensor:
        """The scores of one sequence's drafts, `[chain, 2]`, on every rank."""
        if self.drafter:
            scores = torch.stack([self._scores[sequence, depth] for depth in range(chain)])
        else:
            scores = torch.empty(chain, 2, dtype=torch.float32, device=self.device)
        return self.from_drafter(scores)

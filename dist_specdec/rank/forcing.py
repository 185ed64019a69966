"""Teacher forcing, for `dist-specdec check`. An engine that serves uses none of it.

The output is dictated (`Sampling.forced_tokens`), so every drafter meets the same text, and each
draft is scored on what the drafter would have said in its place.
"""

from functools import partial

import torch
from torch import Tensor

from dist_specdec.cache.layout import locate_nodes
from dist_specdec.cache.slots import SequenceState, SlotState
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.sampler import Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.runner import Runner

# By slot and depth, `[2]`: the dictated token's log-probability, and 1 if it was chosen too.
Scores = dict[tuple[int, int], Tensor]


class ForcingSampler(Sampler):
    """A sampler that gives the dictated tokens, and notes in `scores` how likely they were."""

    def __init__(
        self, shard: Shard, vocabulary: Vocabulary, state: SlotState, scores: Scores | None = None
    ) -> None:
        super().__init__(shard, vocabulary, state)
        shard.forbid_replay_of_rounds()
        self._scores = scores

    def sample(self, logits: Tensor, tree: DraftTree, nodes: Tensor) -> Tensor:
        tokens = super().sample(logits, tree, nodes)
        sequences = self._state.sequences
        forced = {
            row: (slot, depth)
            for row, (slot, depth) in enumerate(locate_nodes(tree, nodes))
            if sequences[slot].sampling.forced_tokens
        }
        if forced:
            rows = upload(list(forced), tokens.device)
            ids = [_dictated(sequences[slot], depth) for slot, depth in forced.values()]
            dictated = upload(ids, tokens.device)
            if self._scores is not None:
                scores = self._score(logits[rows], dictated, chosen=tokens[rows])
                self._scores.update(zip(forced.values(), scores, strict=True))
            tokens[rows] = dictated
        return tokens

    def _score(self, logits: Tensor, dictated: Tensor, chosen: Tensor) -> Tensor:
        """`[rows, 2]`. A token that this vocabulary lacks has a log-probability of -inf."""
        others = self._columns.local_ids != dictated[:, None]
        parts = torch.stack([logits.masked_fill(others, -torch.inf).amax(-1), logits.logsumexp(-1)])
        if (group := self._columns.group).size > 1:
            parts = group.all_gather(parts).logsumexp(0)
        return torch.stack([parts[0] - parts[1], (chosen == dictated).float()], 1)


def _dictated(sequence: SequenceState, depth: int) -> int:
    """The token that is to follow a sequence's committed ones and `depth` drafts."""
    return sequence.sampling.forced_tokens[len(sequence.tokens) + depth - sequence.prompt_len]


class ForcingRunner(Runner):
    """A runner whose target and drafter both follow the dictated text. It reports the scores."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._scores: Scores = {}
        scoring = partial(ForcingSampler, scores=self._scores)
        super().__init__(plan, device, target_sampler=ForcingSampler, draft_sampler=scoring)

    def step(self, step: Step, pad_to: int = 0) -> StepResult:
        result = super().step(step, pad_to)
        for work, outcome in zip(step.work, result.outcomes, strict=True):
            if work.chain and self.state.sequences[work.slot].sampling.forced_tokens:
                outcome.scores = self._of_chain(work.slot, work.chain).tolist()
        self._scores.clear()
        return result

    def _of_chain(self, slot: int, chain: int) -> Tensor:
        """The scores of one sequence's drafts, `[chain, 2]`, on every rank."""
        if self.round.drafter:
            scores = torch.stack([self._scores[slot, depth] for depth in range(chain)])
        else:
            scores = torch.empty(chain, 2, dtype=torch.float32, device=self.device)
        return self.round.relay.from_drafter(scores)

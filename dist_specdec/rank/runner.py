"""One step on one rank: take the driver's news, propose, verify."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import SequenceState
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.interface import Drafter
from dist_specdec.kernels.transfer import download
from dist_specdec.layers.sampler import Sampler, SamplerFactory
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Step, StepResult, Work
from dist_specdec.rank.clock import Clock
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.verifier import Verifier, read_outcomes


@dataclass
class Runner:
    """Runs steps for one plan on one rank. `Rank` fills in the models that this rank holds.

    Every rank gets the same `Step`. A rank has a verifier, a drafter or both, and what the other
    would have given it reaches it by broadcast.
    """

    plan: Plan
    device: torch.device
    groups: dict[range, Group]
    target_sampler: SamplerFactory = Sampler
    draft_sampler: SamplerFactory = Sampler
    verifier: Verifier | None = None
    drafter: Drafter | None = None
    encodings: list[Encoding] = field(default_factory=list)  # for encoder-decoder models
    caches: list[KvCache] = field(default_factory=list)
    sequences: dict[int, SequenceState] = field(default_factory=dict)  # by slot

    def step(self, step: Step) -> StepResult:
        """A round of speculative decoding for the whole batch, with any prefill chunks."""
        clock = Clock(self.device)
        self._update(step)
        if self.encodings:
            for encoding in self.encodings:
                encoding(step, self.sequences)
            self._take_collective_time()
            clock.mark()
        drafts = self._propose(step.work)
        clock.mark()
        result = StepResult([], draft_collectives_s=self._take_collective_time())

        if step.verifies:
            done = self.verifier and self.verifier.verify(step.work, self.sequences, drafts)
            self._hand_over_taps(step.work, done.taps if done else None)
            clock.mark()
            if self.verifier and done:
                result.outcomes = self.verifier.read(step.work, self.sequences, done)
            *encoded, result.draft_s, result.verify_s = clock.laps()
            result.verify_collectives_s = self._take_collective_time()
        else:
            result.outcomes = read_outcomes(step.work, download(drafts), [])
            *encoded, result.draft_s = clock.laps()
        result.encode_s = sum(encoded, 0.0)
        return result

    def from_drafter(self, values: Tensor) -> Tensor:
        """The drafter's `values`, on every rank. A rank without it passes a tensor to be filled."""
        placement = self.plan.placement
        if placement.draft == placement.target:
            return values
        return self.groups[placement.world].broadcast(values, placement.draft[0])

    def _update(self, step: Step) -> None:
        """Take in the new sequences, their pages, and the tokens committed since the last step."""
        for admission in step.admissions:
            self.sequences[admission.slot] = SequenceState(admission)
        for cache in self.caches:
            cache.assign(step.pages)
        for work in step.work:
            sequence = self.sequences[work.slot]
            sequence.tokens += work.new_tokens
            sequence.masks = work.masks

    def _propose(self, work: Sequence[Work]) -> Tensor:
        """Every sequence's drafts, end to end."""
        count = sum(item.chain for item in work)
        if self.drafter:
            drafts = self.drafter.propose(work, self.sequences)
        else:
            drafts = torch.empty(count, dtype=torch.int32, device=self.device)
        return self.from_drafter(drafts) if count else drafts

    def _hand_over_taps(self, work: Sequence[Work], taps: Tensor | None) -> None:
        """Give the drafter the target's hidden states, if it reads any."""
        draft, placement = self.plan.draft, self.plan.placement
        if not (draft and draft.taps and any(item.drafting for item in work)):
            return
        if taps is None:
            size = sum(item.rows for item in work), len(draft.taps) * self.plan.target.shape.hidden
            taps = torch.empty(size, dtype=torch.float32, device=self.device)
        if placement.world != placement.target:
            taps = self.groups[placement.world].broadcast(taps, 0)
        if self.drafter:
            self.drafter.observe(work, taps)

    def _take_collective_time(self) -> float:
        """The seconds spent in collectives since this was last called."""
        total = 0.0
        for group in self.groups.values():
            total += group.seconds.item()
            group.seconds[0] = 0
        return total

"""Running a step on one rank: trim, propose, verify."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import SequenceState
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.common.chain import Drafter
from dist_specdec.kernels.transfer import download
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Step, StepResult, Work
from dist_specdec.rank.clock import Clock
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.verifier import Verifier, read_outcomes


@dataclass
class Runner:
    """A rank has a verifier, a drafter or both; what it lacks reaches it by broadcast."""

    plan: Plan
    device: torch.device
    groups: dict[range, Group]
    verifier: Verifier | None = None
    drafter: Drafter | None = None
    encodings: list[Encoding] = field(default_factory=list)
    caches: list[KvCache] = field(default_factory=list)
    sequences: dict[int, SequenceState] = field(default_factory=dict)

    def step(self, step: Step) -> StepResult:
        clock = Clock(self.device)
        self._update(step)
        if self.encodings:
            for encoding in self.encodings:
                encoding(step, self.sequences)
            self._take_collective_time()
            clock.mark()
        drafts = self._propose(step.work)
        scores = self._scores(step.work)
        clock.mark()
        draft_collectives = self._take_collective_time()

        if not step.verifies:
            outcomes = read_outcomes(step.work, download(drafts), [])
            *encoded, draft_s = clock.laps()
            return StepResult(outcomes, draft_s, 0.0, draft_collectives, 0.0, sum(encoded))

        verdict = self.verifier and self.verifier.verify(step.work, self.sequences, drafts)
        self._observe(step.work, verdict.taps if verdict else None)
        clock.mark()
        outcomes = []
        if self.verifier and verdict:
            outcomes = self.verifier.read(step.work, self.sequences, verdict)
            for index, own in scores.items():
                outcomes[index].scores = own.tolist()
        *encoded, draft_s, verify_s = clock.laps()
        collectives = draft_collectives, self._take_collective_time()
        return StepResult(outcomes, draft_s, verify_s, *collectives, sum(encoded, 0.0))

    def _update(self, step: Step) -> None:
        for admission in step.admissions:
            self.sequences[admission.slot] = SequenceState(
                admission.prompt_len, admission.sampling, admission.source
            )
        for update in step.pages:
            for cache in self.caches:
                cache.assign(update)
        for work in step.work:
            sequence = self.sequences[work.slot]
            sequence.tokens += work.new_tokens
            sequence.masks = work.masks

    def _propose(self, work: Sequence[Work]) -> Tensor:
        count, placement = sum(each.chain for each in work), self.plan.placement
        if self.drafter:
            drafts = self.drafter.propose(work, self.sequences)
        else:
            drafts = torch.empty(count, dtype=torch.int32, device=self.device)
        if placement.draft == placement.target or not count:
            return drafts
        return self.groups[placement.world].broadcast(drafts, placement.draft[0])

    def _scores(self, work: Sequence[Work]) -> dict[int, Tensor]:
        """What the drafter's sampler noted, `[chain, 2]`, for each `work` that has a forced_tokens."""
        found, placement = {}, self.plan.placement
        for index, each in enumerate(work):
            if each.chain and (sequence := self.sequences[each.slot]).sampling.forced_tokens:
                own = torch.empty(each.chain, 2, dtype=torch.float32, device=self.device)
                if self.drafter:
                    own = torch.stack([sequence.scores[depth] for depth in range(each.chain)])
                if placement.draft != placement.target:
                    own = self.groups[placement.world].broadcast(own, placement.draft[0])
                found[index] = own
        return found

    def _observe(self, work: Sequence[Work], taps: Tensor | None) -> None:
        draft, placement = self.plan.draft, self.plan.placement
        if not (draft and draft.taps and any(each.drafting for each in work)):
            return
        if taps is None:
            size = sum(each.rows for each in work), len(draft.taps) * self.plan.target.shape.hidden
            taps = torch.empty(size, dtype=torch.float32, device=self.device)
        if placement.world != placement.target:
            taps = self.groups[placement.world].broadcast(taps, 0)
        if self.drafter:
            self.drafter.observe(work, taps)

    def _take_collective_time(self) -> float:
        total = 0.0
        for group in self.groups.values():
            total += group.seconds.item()
            group.seconds[0] = 0
        return total

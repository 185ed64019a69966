"""Choosing each sequence's drafts from among the proposers."""

from collections.abc import Sequence

from dist_specdec.config.plan import Plan
from dist_specdec.driver.sequence import Proposal, RunningSequence, SequenceResult
from dist_specdec.driver.speculation.chain import ChainProposer
from dist_specdec.driver.speculation.guess import GuessProposer
from dist_specdec.driver.speculation.proposer import Proposer
from dist_specdec.driver.speculation.suffix import SuffixProposer
from dist_specdec.protocol import Step, StepResult


class Speculator:
    """All that the `Scheduler` knows of speculation: it asks for drafts, and reports results.

    A sequence's drafts come from the first of these proposers that has any:

    1. The request's guess at its own output, which costs nothing.
    2. A match in the sequence's own text, in place of the drafter's drafts or beside them.
    3. The drafter.
    """

    def __init__(self, plan: Plan) -> None:
        self.drafter = ChainProposer(plan)
        self._proposers: list[Proposer] = [GuessProposer()]
        if plan.suffix:
            self._proposers.append(SuffixProposer(plan.suffix, self.drafter))
        self._proposers.append(self.drafter)

    def prepare(self, running: Sequence[RunningSequence], arriving: int) -> None:
        """Begin a step, settling what depends on the whole batch."""
        for proposer in self._proposers:
            proposer.prepare(running, arriving)

    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal:
        """The drafts for one of `batch_size` running sequences."""
        for proposer in self._proposers:
            if proposal := proposer.propose(sequence, batch_size):
                return proposal
        return Proposal()

    def finish(self, step: Step) -> None:
        """Complete a step that has all its work."""
        self.drafter.finish(step)

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        """Learn from a step that took `wall` seconds. Call this before it is committed."""
        for proposer in self._proposers:
            proposer.observe(parts, result, wall)

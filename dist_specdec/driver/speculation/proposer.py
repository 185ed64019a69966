"""The interface that every origin of drafts has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from dist_specdec.driver.sequence import Proposal, RunningSequence, SequenceResult
from dist_specdec.protocol import StepResult


class Proposer(ABC):
    """One origin of drafts. The `Speculator` calls these three methods, in this order, each step.

    Whatever it proposes changes only the speed, since the target verifies every draft.
    """

    def prepare(self, running: Sequence[RunningSequence], arriving: int) -> None:  # noqa: B027
        """Look at the batch before a step is scheduled. Up to `arriving` more may be admitted."""

    @abstractmethod
    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal | None:
        """Drafts for one of `batch_size` running sequences, or None to leave it to the next."""

    def observe(  # noqa: B027
        self, parts: Sequence[SequenceResult], result: StepResult, wall: float
    ) -> None:
        """Learn from a step of `wall` seconds, whoever drafted for it, before it is committed."""

"""Drafts from the drafter: the length of the chain that it is to propose for each sequence."""

from collections.abc import Callable, Sequence

from dist_specdec.config.plan import Draft
from dist_specdec.driver.sequence import RunningSequence, SequenceResult
from dist_specdec.driver.speculation.auto_chain import ChainPolicy
from dist_specdec.driver.speculation.collapse import CollapseWatch
from dist_specdec.driver.speculation.proposer import Proposal, Proposer
from dist_specdec.protocol import StepResult


class ChainProposer(Proposer):
    """Asks for a request's fixed chain, or for what the `ChainPolicy` picks under `chain: auto`.

    It serves the `Speculator`. A sequence's `DraftCursor` may yet shorten the chain. In a prefill
    it proposes nothing, and takes the chain to mean that the drafter should keep pace.
    """

    def __init__(self, draft: Draft | None) -> None:
        self._policy = ChainPolicy(draft)
        self._watch = CollapseWatch()
        self._chains: dict[int, int] = {}  # for this step, by slot

    def prepare(self, running: Sequence[RunningSequence]) -> None:
        """Settle all chains at once, since the best length depends on the size of the pass."""
        self._chains = {}
        automatic = []
        other_rows = 0
        for sequence in running:
            chain = sequence.generation.chain if sequence.cursor else 0
            if chain == "auto":
                automatic.append(sequence)
                continue
            self._chains[sequence.slot] = chain
            if sequence.decoding:
                other_rows += 1 + chain
        if automatic:
            automatic.sort(key=_cost_of_probing)  # if only one is to probe, it is the first
            chosen = self._policy.choose(len(automatic), other_rows)
            for sequence, length in zip(automatic, chosen, strict=True):
                self._chains[sequence.slot] = length

    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal | None:
        chain = self._chains.get(sequence.slot, 0)
        return Proposal(chain=chain) if chain else None

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        wall -= result.encode_s + result.recording_s  # which say nothing of a chain's cost
        self._policy.observe(parts, result.draft_s, wall)
        for part in parts:
            if part.work.chain and part.outcome.drafts:
                self._watch.observe(part.work.end, part.accepted > 0)

    def terms_for_given_drafts(
        self, sequence: RunningSequence, batch_size: int
    ) -> tuple[Callable[[int], float], float]:
        """What other drafts must beat to replace this sequence's chain: see `ChainPolicy`."""
        return self._policy.terms_for_given_drafts(batch_size, self._chains.get(sequence.slot, 0))


def _cost_of_probing(sequence: RunningSequence) -> tuple[bool, int]:
    """A sort key: decoding sequences first, and of those, the least for the drafter to catch up."""
    assert sequence.cursor
    return not sequence.decoding, sequence.length - sequence.cursor.length

"""Drafts from a sequence's own text: what followed its ending the first time that it appeared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import SuffixMatching
from dist_specdec.drafters.suffix.automaton import SuffixAutomaton
from dist_specdec.drafters.suffix.odds import MatchOdds
from dist_specdec.driver.sequence import Proposal, RunningSequence, SequenceResult
from dist_specdec.driver.speculation.chain import ChainProposer
from dist_specdec.driver.speculation.proposer import Proposer
from dist_specdec.protocol import StepResult


@dataclass(slots=True)
class _Search:
    """One sequence's automaton, and the match that it found for this step."""

    automaton: SuffixAutomaton
    matched: int = 0  # the length of the longest ending that came earlier
    following: Sequence[int] = ()  # what came after it then


class SuffixProposer(Proposer):
    """Proposes the continuations of suffix matches, for the `Speculator`.

    Under a fixed chain, any match that is long enough is proposed. Under `chain: auto`, one is
    proposed as far as its rows pay for themselves, and only if that beats the drafter's chain.
    Where the drafter grows a tree, or is not beaten, the match is one more branch of its search.
    """

    def __init__(self, settings: SuffixMatching, chains: ChainProposer) -> None:
        self._settings = settings
        self._chains = chains
        self._odds = MatchOdds()
        # An entry goes when its sequence finishes or is preempted.
        self._searches: WeakKeyDictionary[RunningSequence, _Search] = WeakKeyDictionary()

    def prepare(self, running: Sequence[RunningSequence], arriving: int) -> None:
        """Find each sequence's match. This keeps pace with a prefill, so no step reads it whole."""
        for sequence in running:
            if not sequence.speculates:
                continue
            search = self._searches.get(sequence)
            if search is None:
                search = self._searches[sequence] = _Search(SuffixAutomaton(sequence.tokens))
            search.automaton.read_to(sequence.length + 1)  # the newest token has no row yet
            search.matched, search.following = search.automaton.match(MAX_CHAIN)

    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal | None:
        search = self._searches.get(sequence) if sequence.decoding else None
        if not (search and search.following and search.matched >= self._settings.shortest):
            return None
        generation = sequence.generation
        following = search.following[: generation.room_for_drafts]
        rival = self._chains.propose(sequence, batch_size)
        branched = (
            self._as_branch(rival, search.matched, following) if generation.may_branch else None
        )
        if generation.tree or (branched and branched.search and branched.search.width > 1):
            return branched
        if generation.chain == "auto":
            price, gain = self._chains.terms_for_given_drafts(sequence, batch_size)
            count = self._odds.best_count(search.matched, len(following), price, gain)
        elif search.matched >= self._settings.shortest_for_fixed_chain:
            count = generation.chain
        else:
            return None
        drafts = following[:count]
        return Proposal(given=drafts) if drafts else branched

    def _as_branch(
        self, grown: Proposal | None, matched: int, following: Sequence[int]
    ) -> Proposal | None:
        """The drafter's proposal with the match added, if that proposal is a search."""
        if not (grown and grown.search):
            return None
        given = following[: grown.search.most if grown.search.least == 0 else grown.chain]
        search = replace(grown.search, given_chances=self._odds.chances(matched, len(given)))
        return Proposal(given, grown.chain, search)

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        for part in parts:
            if part.is_round and (search := self._searches.get(part.sequence)):
                emitted = part.outcome.tokens[: part.accepted + 1]
                self._odds.observe(search.matched, search.following, emitted)

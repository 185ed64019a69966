"""Drafts from the drafter: the chain or the tree that it is to propose for each sequence."""

from collections.abc import Callable, Sequence

from dist_specdec.confidence import CHOICES, Prices
from dist_specdec.config.options import MAX_CHAIN, MAX_TREE
from dist_specdec.config.plan import Plan
from dist_specdec.driver.sequence import Proposal, RunningSequence, SequenceResult
from dist_specdec.driver.speculation.auto_chain import REST, ChainPolicy, Load
from dist_specdec.driver.speculation.calibration import Calibrator
from dist_specdec.driver.speculation.collapse import CollapseWatch
from dist_specdec.driver.speculation.proposer import Proposer
from dist_specdec.driver.speculation.shapes import Shape
from dist_specdec.protocol import Drafting, Search, Step, StepResult


class ChainProposer(Proposer):
    """Asks for a request's fixed shape, or for what the `ChainPolicy` picks under `chain: auto`.

    It serves the `Speculator`. A sequence's `DraftCursor` may yet cut the shape down. In a prefill
    it proposes nothing, and takes any depth to mean that the drafter should keep pace.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._policy = ChainPolicy(plan.draft)
        self._calibrator = Calibrator()
        self._watch = CollapseWatch()
        # Whether a round may look at its drafts' chances between passes, and stop when more
        # would not pay. That costs a CPU little. A GPU would stand idle, and so runs a fixed shape.
        self.stops_in_round = False
        # These are for one step.
        self._shapes: dict[int, Shape] = {}  # by slot
        self._searches: dict[int, Search] = {}  # by slot
        self._share = 0  # of the batch's drafts, for each sequence whose search has no least
        self._prices: Prices | None = None

    def prepare(self, running: Sequence[RunningSequence], arriving: int) -> None:
        """Settle all shapes at once, since the best one depends on the size of the pass."""
        self._shapes = {}
        self._searches = {}
        self._prices = None
        most = min(MAX_TREE, self._plan.most_drafts // max(1, len(running) + arriving))
        trees: dict[tuple[int, int | str], Shape] = {}  # by the drafts and the chain asked for
        automatic = []
        other_rows = 0
        for sequence in running:
            generation = sequence.generation
            chain = generation.chain if sequence.cursor else 0
            if chain and generation.tree:
                asked = min(generation.tree, most), chain
                if asked not in trees:
                    trees[asked] = self._fixed_tree(Load(len(running), 0, most, True), *asked)
                shape = trees[asked]
                self._searches[sequence.slot] = Search(shape.width, shape.drafts, shape.drafts)
            elif chain == "auto":
                automatic.append(sequence)
                continue
            else:
                shape = Shape.chain(chain)
            self._shapes[sequence.slot] = shape
            if sequence.decoding:
                other_rows += 1 + shape.drafts
        if automatic:
            may_branch = any(sequence.generation.may_branch for sequence in automatic)
            self._choose(automatic, Load(len(automatic), other_rows, most, may_branch))

    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal | None:
        shape = self._shapes.get(sequence.slot, REST)
        if not shape.drafts:
            return None
        search = self._searches.get(sequence.slot)
        return Proposal(chain=self._deepest(shape, search), search=search)

    def finish(self, step: Step) -> None:
        """Give a step that searches its calibration, and the terms for sharing its drafts."""
        if step.searches:
            sharing = sum(not work.least for work in step.work if work.search)
            step.calibrations = self._calibrator.by_depth[: max(work.chain for work in step.work)]
            step.shared_drafts = self._share * sharing
            step.prices = self._prices

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        if not result.recording_s:  # a round that was just recorded is no sample of its replays
            self._policy.observe(parts, result, wall - result.encode_s - result.balancing_s)
        for part in (part for part in parts if part.work.chain):
            if drafting := part.outcome.drafting:
                hits = self._learn_choices(drafting, part.outcome.tokens[: part.accepted + 1])
            else:
                hits = [depth < part.accepted for depth in range(part.work.chain)]
                del hits[part.accepted + 1 :]
            self._policy.acceptance.observe(hits)
            if hits and (part.outcome.drafts or drafting):
                self._watch.observe(part.work.end, hits[0])

    def terms_for_given_drafts(
        self, sequence: RunningSequence, batch_size: int
    ) -> tuple[Callable[[int], float], float]:
        """What other drafts must beat to replace this sequence's own: see `ChainPolicy`."""
        shape = self._shapes.get(sequence.slot, REST)
        return self._policy.terms_for_given_drafts(batch_size, shape)

    def _fixed_tree(self, load: Load, drafts: int, chain: int | str) -> Shape:
        assert self._plan.draft
        if isinstance(chain, int):
            return Shape.tree(drafts, min(chain, self._plan.draft.longest_chain))
        return self._policy.tree_of(drafts, load)

    def _choose(self, sequences: list[RunningSequence], load: Load) -> None:
        """Settle the shapes of the sequences that leave all to the policy."""
        stops = self.stops_in_round and self._plan.searches and self._policy.stopping_pays(load)
        searches = stops if self.stops_in_round else not self._plan.why_no_trees
        load = load._replace(may_branch=load.may_branch and searches)
        shape = self._policy.choose(load, explores=not stops)
        if not (sequences := [each for each in sequences if self._is_worth_following(each)]):
            return
        if self._policy.is_trying:
            self._shapes[min(sequences, key=_cost_of_probing).slot] = shape
            return
        self._shapes |= {sequence.slot: shape for sequence in sequences}
        if not (shape.drafts and searches):
            return
        most = min(load.most_drafts, _with_headroom(shape.drafts))
        self._share = most if stops else shape.drafts
        self._prices = self._policy.prices(shape._replace(drafts=most)) if stops else None
        for sequence in sequences:
            width = shape.width if sequence.generation.may_branch else 1
            self._searches[sequence.slot] = Search(width, 0, most)

    def _is_worth_following(self, sequence: RunningSequence) -> bool:
        """Whether the drafter should catch up on this sequence.

        A prefix that the target found in the cache is not counted, since it is likely to recur.
        """
        generation = sequence.generation
        uncached = len(sequence.tokens) - generation.stats.cached_tokens
        rows = min(_rows_behind(sequence), uncached)
        return self._policy.catching_up_pays(rows, generation.room_for_drafts)

    def _deepest(self, shape: Shape, search: Search | None) -> int:
        """How deep the drafter may go. A shape is the best on average, and a sure run beats it."""
        assert self._plan.draft
        is_free_to_share = self._plan.draft.flat_cost and len(self._searches) > 1
        if search and not search.least and (self._prices or is_free_to_share):
            return min(MAX_CHAIN, _with_headroom(shape.depth))
        return shape.depth

    def _learn_choices(self, drafting: Drafting, emitted: list[int]) -> list[bool]:
        """Learn from the choices along an accepted path. Says by depth if the best was right."""
        hits = []
        for depth, token in enumerate(emitted):
            if (choices := drafting.choices.get(tuple(emitted[:depth]))) is None:
                break
            winner = choices.ids.index(token) if token in choices.ids else CHOICES
            self._calibrator.observe(depth, choices.scores, winner)
            self._policy.acceptance.observe_winner(winner)
            hits.append(winner == 0)
        return hits


def _with_headroom(usual: int) -> int:
    """What one sequence may get in a round whose drafts go to the likeliest, given the average."""
    return 2 * usual + 1


def _cost_of_probing(sequence: RunningSequence) -> tuple[bool, int]:
    """A sort key: decoding sequences first, and of those, the least for the drafter to catch up."""
    return not sequence.decoding, _rows_behind(sequence)


def _rows_behind(sequence: RunningSequence) -> int:
    """The tokens that the drafter has yet to read before it can propose."""
    assert sequence.cursor
    return len(sequence.tokens) - sequence.cursor.length

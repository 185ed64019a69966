"""`chain: auto`: the shape of drafts that yields the most tokens a second, as far as is known."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from dist_specdec.confidence import Prices
from dist_specdec.config.plan import Draft
from dist_specdec.driver.sequence import SequenceResult
from dist_specdec.driver.speculation.acceptance import AcceptanceRates
from dist_specdec.driver.speculation.economy import ROUND_TOKENS, Economy, lagged
from dist_specdec.driver.speculation.probing import Probing
from dist_specdec.driver.speculation.shapes import DEPTHS, SIZES, WIDTHS, Shape
from dist_specdec.protocol import StepResult

REST = Shape.chain(0)
# A tree must beat a narrower one by this factor, for the work of branching that no pass's time has.
_BRANCHING_COST = 1.01
_FAMILIARITY = 1.01  # and a new shape a known one, since it must first be recorded
# Weighing all shapes takes long beside a small model's round. So after the first steps, while the
# batch stays the same, it is done only now and then.
_SETTLING_STEPS = 32
_WEIGH_EVERY = 5
_WORTH_OF_STOPPING = 0.025  # the share of a round that may go to deciding how far to draft
_EXPLORE_EVERY = 12  # rounds between tries of a neighbouring size, which keep its cost known
_EXPLORING_DISCOUNT = 0.5  # on the prices of such a round, if it stops by itself
# The price in tokens of verifying one given draft, until a round has been timed. It is high for a
# pass bound by memory, so that only likely drafts are proposed blind.
_UNMEASURED_PRICE = 0.2
# Catching up must be repaid so many times over, since an answer may end early or draft badly.
_CATCH_UP_MARGIN = 2
_HOPED_SAVING = 0.3  # the share of decoding's time that a probe hopes to show drafts can save

_WIDTH, _DEPTH, _SIZE = np.meshgrid(WIDTHS, DEPTHS, SIZES, indexing="ij")  # of every shape
_HANDICAP = _BRANCHING_COST ** np.log2(_WIDTH)


class Load(NamedTuple):
    """The batch that a shape is chosen for."""

    sequences: int  # that are to have it
    other_rows: int  # of other requests, in the same pass
    most_drafts: int  # that a sequence may have
    may_branch: bool


class ChainPolicy:
    """Picks the shape for requests with `chain: auto`. `ChainProposer` asks it once a step.

    A shape's speed is the tokens that it should yield, from `AcceptanceRates`, over the seconds
    that drafting and verifying should take, from the `Economy`. Where rows are cheap that favours
    trees, and where they are dear, a short chain or none.
    """

    def __init__(self, draft: Draft | None) -> None:
        self._draft = draft
        self._economy = Economy(draft)
        self.acceptance = AcceptanceRates()
        self._probing = Probing()
        self._edge = np.ones(_SIZE.shape)  # `_FAMILIARITY` for the shapes that have been used

        self._consulted = False  # for this step; if not, there is no need to learn from it
        self._drafting_rounds = 0
        self._steps = 0
        self._weighed: dict[Load, tuple[np.ndarray, list[float]]] = {}  # the last load's alone
        self._load = Load(1, 0, 0, False)  # what `choose` was last given
        self._saving = 0.0  # the seconds that its choice saves on a token, over plain decoding

    @property
    def is_trying(self) -> bool:
        """Whether the last choice was a mere try of the drafter, for one sequence alone."""
        return self._probing.under_way or not self._economy.measured

    def stopping_pays(self, load: Load) -> bool:
        """Whether rounds are long enough to gain more by stopping than the host's work costs."""
        economy = self._economy
        if not economy.halving.measured:
            return True
        plain_round = economy.verifying.seconds(load.other_rows + load.sequences)
        return economy.halving.seconds(load.sequences) < _WORTH_OF_STOPPING * plain_round

    def choose(self, load: Load, explores: bool) -> Shape:
        """The shape for this step. If it `explores`, it is now and then a size off the best."""
        assert self._draft
        self._consulted = True
        self._load = load
        if not self._economy.measured:  # too little is known yet; one sequence finds out
            return Shape.chain(min(self._draft.suggested_chain, self._draft.longest_chain))
        speeds, by_size = self._weigh(load)
        best = by_size.index(max(by_size))
        self._saving = 1 / by_size[0] - 1 / by_size[best]
        if self._probing.begin(resting=best == 0):
            self._saving = _HOPED_SAVING / by_size[0]
            return Shape.chain(1)
        if best:
            self._drafting_rounds += 1
            turn, phase = divmod(self._drafting_rounds, _EXPLORE_EVERY)
            neighbour = best + (1 if turn % 2 else -1)
            if explores and not phase and neighbour < len(by_size) and by_size[neighbour]:
                best = neighbour
        return self._best_of_size(speeds, best - 1) if best else REST

    def catching_up_pays(self, rows_behind: int, tokens_left: int) -> bool:
        """Whether the last choice saves enough on a sequence for the drafter to read it first.

        A draft model reads the whole prompt again, which a short answer does not repay.
        """
        assert self._draft
        if self._draft.reads_target or rows_behind <= ROUND_TOKENS or not self._economy.measured:
            return True
        cost = self._economy.catching_up.seconds(rows_behind)
        return _CATCH_UP_MARGIN * cost <= self._saving * tokens_left

    def tree_of(self, drafts: int, load: Load) -> Shape:
        """The best tree with so many drafts, for a request that leaves only its depth open."""
        assert self._draft
        self._consulted = True
        if not self._economy.measured:
            return Shape.tree(
                drafts, min(2 * self._draft.suggested_chain, self._draft.longest_chain)
            )
        size = int(SIZES.searchsorted(drafts))
        speeds = self._speeds(load._replace(most_drafts=SIZES[size]))
        depth = self._best_of_size(speeds, size).depth if speeds[..., size].any() else drafts
        return Shape.tree(drafts, min(depth, self._draft.longest_chain))

    def prices(self, shape: Shape) -> Prices:
        """What a round that stops by itself should weigh, if it may go as far as `shape`."""
        economy, (sequences, other_rows, _, _) = self._economy, self._load
        rows = other_rows + sequences
        share = _EXPLORING_DISCOUNT if self._drafting_rounds % _EXPLORE_EVERY == 0 else 1
        counts = range(1 + min(self._most_to_try(self._load), sequences * shape.drafts))
        return Prices(
            rows=[share * economy.price_of_rows(rows, count) for count in counts],
            draft_pass=share * economy.speed * economy.seconds_a_pass(sequences, shape.width),
            onward=self.acceptance.by_depth()[1],
        )

    def terms_for_given_drafts(
        self, batch_size: int, shape: Shape
    ) -> tuple[Callable[[int], float], float]:
        """The price of drafts that cost nothing to make, and the gain that they have to beat.

        The price is that of verifying so many of them. The gain is the net gain of a chain as deep
        as the drafter's `shape`, which they would displace.
        """
        self._consulted = True
        economy, (sequences, other_rows, _, _) = self._economy, self._load
        if not economy.speed:
            return lambda count: _UNMEASURED_PRICE * count, 0.0
        rows = max(batch_size, other_rows + sequences * (1 + shape.drafts)) - shape.drafts

        def price(count: int) -> float:
            return economy.price_of_rows(rows, count)

        if not (self._draft and shape.drafts and economy.measured):
            return price, 0.0
        expected = sum(accumulate(self.acceptance.by_depth()[: shape.depth], mul))
        seconds = self._draft.passes(shape.depth) * economy.seconds_a_pass(sequences, shape.width)
        return price, max(0.0, expected - price(shape.drafts) - economy.speed * seconds / sequences)

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        """Learn the costs of a step that took `wall` seconds."""
        if not self._consulted:
            return
        self._consulted = False
        self._economy.observe(parts, result, wall)
        seconds = self._economy.verifying.seconds
        rows = sum(part.rows for part in parts)
        cost = result.draft_s + max(0, seconds(rows) - seconds(rows - 1))
        accepted = sum(part.accepted for part in parts)
        self._probing.settle(wall, len(parts), cost, accepted, lagged(parts))

    def _weigh(self, load: Load) -> tuple[np.ndarray, list[float]]:
        """The `_speeds` of the shapes that may be tried, and the best by size, 0 first."""
        self._steps += 1
        is_due = self._steps < _SETTLING_STEPS or self._steps % _WEIGH_EVERY == 0
        if is_due or load not in self._weighed:
            verifying = self._economy.verifying
            rows = load.other_rows + load.sequences
            speeds = self._speeds(load)
            speeds[self._most_to_try(load) < load.sequences * _SIZE] = 0
            by_size = [rows / verifying.seconds(rows), *speeds.max((0, 1)).tolist()]
            self._weighed = {load: (speeds, by_size)}
        return self._weighed[load]

    def _most_to_try(self, load: Load) -> int:
        """The most drafts in a pass. Costs beyond those measured are hopeful guesses, so a pass may
        have only twice the rows of the largest so far, or else one draft for each sequence.
        """
        rows = load.other_rows + load.sequences
        return max(load.sequences, 2 * self._economy.verifying.largest - rows)

    def _speeds(self, load: Load) -> np.ndarray:
        """The expected tokens a second by `WIDTHS`, `DEPTHS` and `SIZES`; 0 where none can run."""
        assert self._draft
        economy, draft = self._economy, self._draft
        rows = load.other_rows + load.sequences
        verifying = [economy.verifying.seconds(rows + load.sequences * n) for n in SIZES.tolist()]
        a_pass = [economy.seconds_a_pass(load.sequences, width) for width in WIDTHS.tolist()]
        passes = [draft.passes(depth) for depth in DEPTHS.tolist()]
        seconds = np.outer(a_pass, passes)[..., None] + verifying
        speeds = (rows + load.sequences * self.acceptance.expected()) / seconds
        fits = (_DEPTH <= _SIZE) & (np.minimum(_WIDTH * _DEPTH, load.most_drafts) >= _SIZE)
        allowed = (draft.longest_chain >= _DEPTH) & ((_WIDTH == 1) | load.may_branch)
        return speeds * self._edge / _HANDICAP * (fits & allowed)

    def _best_of_size(self, speeds: np.ndarray, size: int) -> Shape:
        """The fastest shape with `SIZES[size]` drafts."""
        width, depth = divmod(int(speeds[..., size].argmax()), len(DEPTHS))
        self._edge[width, depth, size] = _FAMILIARITY
        return Shape(int(DEPTHS[depth]), int(WIDTHS[width]), int(SIZES[size]))

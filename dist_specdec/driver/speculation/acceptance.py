"""The acceptance model of `chain: auto`: how often the drafter is right, by depth and by choice."""

from collections.abc import Sequence

import numpy as np

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.driver.speculation.shapes import expected_accepted

_MEMORY = 100  # drafts at a depth that its acceptance rate remembers
# Before anything is measured, a first draft is taken to be as good as a middling drafter's. That
# belief is worth few drafts, so that the record soon outweighs it.
_FIRST_PRIOR = 0.6
_FIRST_PRIOR_WEIGHT = 2
# Until a later depth has its own record, it is like the depth before. That is good evidence, so
# it is worth more drafts.
_DEEPER_PRIOR_WEIGHT = 8
_STREAK_ODDS = 1e-4  # a run of first-draft outcomes this unlikely means the rate has changed
# When the best choice is wrong, the others' shares, and that of none. They are worth 20 misses.
_RUNNERS_UP_PRIOR = 20 * np.array([0.3, 0.14, 0.08, 0.05, 0.04, 0.03, 0.02, 0.34])
_RUNNERS_UP_MEMORY = 200  # misses
_REFRESH_EVERY = 16  # rounds between workings-out of `expected`, once so many have been seen


class AcceptanceRates:
    """The chance that the drafter's best choice is right, by depth. `ChainPolicy` has one.

    A depth is reached if a draft was accepted at each before it. The counts fade slowly, and are
    dropped at once when the first drafts show that the text has changed its kind.
    """

    def __init__(self) -> None:
        self._reached = [0.0] * MAX_CHAIN
        self._accepted = [0.0] * MAX_CHAIN
        self._streak = 0  # of first drafts: positive for acceptances, negative for rejections
        self._streak_odds = 1.0  # the chance of that streak, at the rates then believed
        self._runners_up = np.zeros(CHOICES)  # misses, by the choice that was right
        self._rounds = 0  # since the counts were last dropped
        self._expected: np.ndarray | None = None

    def by_depth(self) -> list[float]:
        """The estimated rate at each of `MAX_CHAIN` depths."""
        rates = []
        prior = _FIRST_PRIOR
        weight = _FIRST_PRIOR_WEIGHT
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + weight * prior) / (reached + weight)
            rates.append(rate)
            prior = rate
            weight = _DEEPER_PRIOR_WEIGHT
        return rates

    def expected(self) -> np.ndarray:
        """The drafts that a round of each shape should accept: see `expected_accepted`."""
        if self._expected is None:
            misses = self._runners_up + _RUNNERS_UP_PRIOR
            self._expected = expected_accepted(self.by_depth(), misses[:-1] / misses.sum())
        return self._expected

    def observe(self, hits: Sequence[bool]) -> None:
        """Learn whether the best choice was right at each depth that a round reached."""
        if not hits:
            return
        self._follow_streak(hits[0])
        for depth, hit in enumerate(hits):
            self._reached[depth] += 1 - self._reached[depth] / _MEMORY
            self._accepted[depth] += hit - self._accepted[depth] / _MEMORY
        self._rounds += 1
        if self._rounds < _REFRESH_EVERY or self._rounds % _REFRESH_EVERY == 0:
            self._expected = None

    def observe_winner(self, winner: int) -> None:
        """Learn which of the drafter's choices was right. `CHOICES` stands for none."""
        if winner:
            self._runners_up *= 1 - 1 / _RUNNERS_UP_MEMORY
            self._runners_up[winner - 1] += 1

    def _follow_streak(self, hit: bool) -> None:
        """Add a first draft to the streak. If that is too unlikely, start again from it alone."""
        if hit != (self._streak > 0):
            self._streak = 0
            self._streak_odds = 1.0
        rate = self.by_depth()[0]
        self._streak += 1 if hit else -1
        self._streak_odds *= rate if hit else 1 - rate
        if self._streak_odds < _STREAK_ODDS:
            self._reached = [abs(self._streak)] + [0.0] * (MAX_CHAIN - 1)
            self._accepted = [max(0, self._streak)] + [0.0] * (MAX_CHAIN - 1)
            self._rounds = 0
            self._streak_odds = 1.0

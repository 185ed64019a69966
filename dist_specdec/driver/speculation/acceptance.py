"""The acceptance model of `chain: auto`: how often the drafter is right, by depth in its chain."""

from dist_specdec.config.options import MAX_CHAIN

_MEMORY = 100  # drafts at a depth that its acceptance rate remembers
# Before anything is measured, a first draft is taken to be as good as a middling drafter's. That
# belief is worth few drafts, so that the record soon outweighs it.
_FIRST_PRIOR = 0.6
_FIRST_PRIOR_WEIGHT = 2
# Until a later depth has its own record, it is like the depth before. That is good evidence, so
# it is worth more drafts.
_DEEPER_PRIOR_WEIGHT = 8
_STREAK_ODDS = 1e-4  # a run of first-draft outcomes this unlikely means the rate has changed


class AcceptanceRates:
    """The chance that a draft is accepted once it is reached, by depth. `ChainPolicy` has one.

    A draft is reached if all before it in its chain were accepted. The counts fade slowly, and are
    dropped at once when the first drafts show that the text has changed its kind.
    """

    def __init__(self) -> None:
        self._reached = [0.0] * MAX_CHAIN
        self._accepted = [0.0] * MAX_CHAIN
        self._streak = 0  # of first drafts: positive for acceptances, negative for rejections
        self._streak_odds = 1.0  # the chance of that streak, at the rates then believed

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

    def observe(self, chain: int, accepted: int) -> None:
        """Learn from a chain of which so many drafts were accepted."""
        self._follow_streak(accepted > 0)
        for depth in range(min(chain, accepted + 1, MAX_CHAIN)):
            self._reached[depth] += 1 - self._reached[depth] / _MEMORY
            self._accepted[depth] += (depth < accepted) - self._accepted[depth] / _MEMORY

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
            self._streak_odds = 1.0

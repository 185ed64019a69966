"""How likely a suffix match is to go on, and so how many of its tokens are worth proposing."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

_LONGEST_MATCH = 24  # longer ones are counted with it, since they are all about as sure
_MEMORY = 200  # drafts that a match length's acceptance remembers
# Before anything is measured, a match of this length has even odds, and longer ones better.
_EVEN_ODDS_LENGTH = 3
_PRIOR_WEIGHT = 4.0  # the drafts that this belief is worth: few, so that the record soon wins


class MatchOdds:
    """The chance that a match goes on for one more token, by its length so far.

    The driver's `SuffixProposer` keeps one for all requests, and consults it under `chain: auto`.
    """

    def __init__(self) -> None:
        lengths = range(_LONGEST_MATCH + 1)
        self._reached = [_PRIOR_WEIGHT for _ in lengths]
        self._accepted = [
            _PRIOR_WEIGHT * length / (length + _EVEN_ODDS_LENGTH) for length in lengths
        ]

    def chances(self, matched: int, count: int) -> list[float]:
        """The chance that a match of `matched` tokens goes on for 1, 2, ... `count` more."""
        lengths = (min(length, _LONGEST_MATCH) for length in range(matched, matched + count))
        return list(accumulate((self._accepted[n] / self._reached[n] for n in lengths), mul))

    def best_count(
        self, matched: int, most: int, price: Callable[[int], float], rival: float
    ) -> int:
        """The number of drafts, up to `most`, that gains most after a match of `matched` tokens.

        A gain is the tokens expected, less the `price` of so many drafts. The answer is 0 unless
        some gain beats `rival`.
        """
        best = 0
        best_gain = rival
        for count, expected in enumerate(accumulate(self.chances(matched, most)), 1):
            if (gain := expected - price(count)) > best_gain:
                best = count
                best_gain = gain
        return best

    def observe(self, matched: int, following: Sequence[int], emitted: Sequence[int]) -> None:
        """Learn how far what followed a match agreed with what a round emitted.

        Every round teaches this, whether or not the match was proposed.
        """
        for depth, (predicted, token) in enumerate(zip(following, emitted, strict=False)):
            length = min(matched + depth, _LONGEST_MATCH)
            self._reached[length] += 1 - self._reached[length] / _MEMORY
            self._accepted[length] += (predicted == token) - self._accepted[length] / _MEMORY
            if predicted != token:
                return

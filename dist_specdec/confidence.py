"""A draft's chance of being accepted, from the drafter's own scores.

The target's token is the argmax of its logits plus noise, and the drafter has the same noise. If
the drafter's logits erred by independent Gumbel draws, a softmax of its noisy scores would be the
exact chance of each token. So that is the model, with one more outcome for "none of these".
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

CHOICES = 8  # the tokens that a drafter offers after a node, and so the widest that a tree grows
LARGEST_GAP = 20.0  # below the best score, in logits: a last choice further down counts as this
_PASSES_FORESEEN = 2  # in deciding whether to draft on


class Calibration(NamedTuple):
    """The weights that turn scores into chances. The driver fits them, and the ranks apply them."""

    sharpness: float = 1.5  # multiplies the scores: the inverse of the scale of the drafter's error
    miss: float = -0.5  # the log-odds of "none of these" against the best choice, if all tie
    crowding: float = 0.2  # what that loses for each logit by which the last choice trails the best

    def chances(self, scores: Sequence[float]) -> list[float]:
        """The chance that each choice is the target's token. `scores` fall, perhaps to -inf."""
        best = scores[0]
        if not math.isfinite(best):
            return [0.0] * len(scores)
        weights = [
            math.exp(self.sharpness * (score - best)) if score > -math.inf else 0.0
            for score in scores
        ]
        none = math.exp(self.miss - self.crowding * min(best - scores[-1], LARGEST_GAP))
        total = sum(weights) + none
        return [weight / total for weight in weights]


class Prices(NamedTuple):
    """What drafting and verifying cost in one round, in the tokens that their time could yield.

    With these a round goes only as far as pays, which takes a look at the chances between passes.
    """

    rows: Sequence[float]  # of verifying 0, 1, ... drafts; there may be no more than these
    draft_pass: float
    onward: float  # the usual chance of a draft, once its parent is accepted

    def best_count(self, chances: Sequence[float]) -> int:
        """How many drafts to verify, of those with these falling chances."""
        gains = self._gains(chances)
        return gains.index(max(gains))

    def pass_pays(self, chances: Sequence[float], newest: Sequence[float]) -> bool:
        """Whether to draft on, given all drafts' chances and those of the last pass's.

        Rows may be priced in steps, so that only several more drafts together pay.
        """
        hoped = sorted(chances, reverse=True)
        to_beat = max(self._gains(hoped))
        for _ in range(_PASSES_FORESEEN):
            newest = [chance * self.onward for chance in newest]
            hoped = sorted(hoped + newest, reverse=True)
            to_beat += self.draft_pass
            if max(self._gains(hoped)) > to_beat:
                return True
        return False

    def _gains(self, chances: Sequence[float]) -> list[float]:
        """The tokens expected from the first 0, 1, ... drafts, less their price."""
        return list(map(operator.sub, accumulate(chances, initial=0.0), self.rows))

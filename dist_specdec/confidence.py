"""A draft's chance of being accepted, from the drafter's own scores.

The target's token is the argmax of its logits plus noise, and the drafter has the same noise. If
the drafter's logits erred by independent Gumbel draws, a softmax of its noisy scores would be the
exact chance of each token. So that is the model, with one more outcome for "none of these".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

CHOICES = 8  # the tokens that a drafter offers after a node, and so the widest that a tree grows
LARGEST_GAP = 20.0  # below the best score, in logits: a last choice further down counts as this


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

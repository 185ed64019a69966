"""Fitting the `Calibration` that turns a drafter's scores into chances, while the engine runs."""

import numpy as np

from dist_specdec.confidence import CHOICES, LARGEST_GAP, Calibration
from dist_specdec.config.options import MAX_CHAIN

_MEMORY = 512  # verified nodes that the fit remembers
_REFIT_EVERY = 24  # nodes
# The weights are `Calibration`'s at the root, and what each gains with the logarithm of the depth.
_PRIOR = np.array([*Calibration(), 0, 0, 0])
_PRIOR_PRECISION = np.diag([2.0, 0.5, 20.0, 10.0, 2.0, 50.0])  # the inverses of its variances
_LONGEST_STEP = 0.5  # of any weight in one refit, so that a few odd nodes cannot throw it far
# Within these a chance falls with the score, and no exponential overflows.
_LOWEST = Calibration(sharpness=0.05, miss=-10, crowding=0)
_HIGHEST = Calibration(sharpness=20, miss=20, crowding=2)


class Calibrator:
    """A multinomial logistic regression of the target's token on the drafter's choices.

    Every node of an accepted path gives a sample, whether or not its children were verified. Each
    refit is one Newton step on the latest samples. `ChainProposer` has one for all requests.
    """

    def __init__(self) -> None:
        self._weights = _PRIOR.copy()
        self._scores = np.zeros((_MEMORY, CHOICES))
        self._depths = np.zeros(_MEMORY, int)
        self._winners = np.zeros(_MEMORY, int)
        self._seen = 0
        self.by_depth = self._calibrations()

    def observe(self, depth: int, scores: list[float], winner: int) -> None:
        """Learn which choice after a node was right. `winner` is `CHOICES` if none was."""
        if not np.isfinite(scores[0]):
            return
        sample = self._seen % _MEMORY
        self._scores[sample] = scores
        self._depths[sample] = depth
        self._winners[sample] = winner
        self._seen += 1
        if self._seen % _REFIT_EVERY == 0:
            self._refit(min(self._seen, _MEMORY))
            self.by_depth = self._calibrations()

    def _refit(self, count: int) -> None:
        features = self._features(count)
        odds = features @ self._weights
        chances = np.exp(odds - odds.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        centred = features - chances[:, None] @ features
        gradient = centred[np.arange(count), self._winners[:count]].sum(0)
        gradient -= _PRIOR_PRECISION @ (self._weights - _PRIOR)
        spread = (centred * np.sqrt(chances)[..., None]).reshape(-1, len(_PRIOR))
        step = np.linalg.solve(spread.T @ spread + _PRIOR_PRECISION, gradient)
        self._weights += step / max(1, np.abs(step).max() / _LONGEST_STEP)

    def _features(self, count: int) -> np.ndarray:
        """What the weights multiply: `[samples, the choices and then "none of these", weights]`."""
        scores = self._scores[:count]
        gaps = np.maximum(scores - scores[:, :1], -LARGEST_GAP)
        features = np.zeros((count, CHOICES + 1, len(Calibration._fields)))
        features[:, :CHOICES, 0] = gaps
        features[:, CHOICES, 1] = 1
        features[:, CHOICES, 2] = gaps[:, -1]
        deepness = np.log1p(self._depths[:count])[:, None, None]
        return np.concatenate([features, features * deepness], 2)

    def _calibrations(self) -> list[Calibration]:
        at_root, slopes = np.split(self._weights, 2)
        weights = at_root + np.log1p(np.arange(MAX_CHAIN))[:, None] * slopes
        return [Calibration(*row) for row in weights.clip(_LOWEST, _HIGHEST).tolist()]

"""Whether one arm is faster than another: a paired t interval on the logarithms of their rates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np

from dist_specdec.tools.bench.sweep import Trial

CONFIDENCE = 0.95
_FEWEST_PROMPTS = 4  # with fewer as the samples, t is over 4 and hardly any difference shows
_STEPS = 10_000  # of the integral in `_t_quantile`, which is then right to four digits

Verdict = Literal["faster", "slower", "within noise", "unknown"]


@dataclass(frozen=True)
class Comparison:
    """One arm's speed as a multiple of another's. Its fields are the JSON report's."""

    ratio: float  # the geometric mean over the samples
    interval: tuple[float, float] | None  # of the ratio, at CONFIDENCE; None from one sample
    samples: int
    verdict: Verdict


def compare(trials: Sequence[Trial], baseline: Sequence[Trial]) -> Comparison | None:
    """Compare two arms' trials of the same prompts, in the same order. None if none has a rate.

    Repeats of a prompt share its acceptance, so their mean is one sample. Only where there are
    very few prompts, or sets of them, is each repeat a sample.
    """
    by_prompt = defaultdict(list)
    for trial, base in zip(trials, baseline, strict=True):
        if trial.tokens_per_s and base.tokens_per_s:
            by_prompt[trial.first].append(math.log(trial.tokens_per_s / base.tokens_per_s))
    if not by_prompt:
        return None
    if len(by_prompt) < _FEWEST_PROMPTS:
        samples = [ratio for repeats in by_prompt.values() for ratio in repeats]
    else:
        samples = [fmean(repeats) for repeats in by_prompt.values()]
    mean, count = fmean(samples), len(samples)
    if count == 1:
        return Comparison(math.exp(mean), None, count, "unknown")
    margin = _t_quantile(count - 1) * stdev(samples) / math.sqrt(count)
    verdict: Verdict = "within noise"
    if abs(mean) > margin:
        verdict = "faster" if mean > 0 else "slower"
    interval = math.exp(mean - margin), math.exp(mean + margin)
    return Comparison(math.exp(mean), interval, count, verdict)


def _t_quantile(degrees: int) -> float:
    """The bound that Student's |t| keeps with probability CONFIDENCE, for these degrees of freedom.

    With t = sqrt(degrees) tan(angle), the angle's density is proportional to cos^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, _STEPS + 1)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))

"""From `check`'s runs to its findings: acceptance, and whether another wiring is better."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_specdec.driver.speculation.collapse import rate_at_most
from dist_specdec.errors import RequestError
from dist_specdec.results import Result
from dist_specdec.tools.check.probing import Probes

_NEAR_NOTHING = 0.1  # of first drafts accepted
_FALSE_ALARMS = 0.01  # the chance that noise names any of the rewirings
_LEAST_GAIN = 0.01  # nats a token: a smaller gain is not worth an option, however certain
_BLOCK = 16  # positions whose scores count as one observation, since neighbours go together
_FLIPS = 20_000
_LEAST_LOGPROB = -30.0
_SETTLED = 32  # rounds; with fewer, a span of contexts is no yardstick for longer ones

# The log-probability of the target's token, and 1 if it came first, by prompt, position and depth.
Scores = dict[tuple[int, int, int], list[float]]


@dataclass(frozen=True)
class Depth:
    depth: int
    reached: int  # drafts at this depth whose predecessors were all accepted
    accepted: int


@dataclass(frozen=True)
class Span:
    first: int  # context lengths, inclusive
    last: int
    rounds: int
    first_accepted: int
    tokens_per_round: float

    @property
    def rate(self) -> float:
        return self.first_accepted / self.rounds


@dataclass(frozen=True)
class Wiring:
    description: str
    options: dict[str, Any]
    scored: int  # drafts; a token outside the draft's vocabulary says nothing about wiring
    logprob: float  # of the target's tokens, on average
    top_1: float
    gain: float  # in `logprob`, over the drafter as configured
    p_value: float  # of so large a gain by chance
    better: bool

    @property
    def suspect(self) -> bool:
        """More text might show that it is better."""
        return self.gain >= _LEAST_GAIN and self.p_value < 0.05


@dataclass(frozen=True)
class Findings:
    depths: list[Depth]
    tokens_per_round: float  # the target's own included
    contexts: list[Span]
    collapses_from: int | None
    wirings: list[Wiring]  # the first is the drafter as configured
    fix: Wiring | None
    near_nothing: bool

    @property
    def passed(self) -> bool:
        return not (self.fix or self.near_nothing)


def diagnose(probes: Probes, rewirings: Mapping[str, dict[str, Any]]) -> Findings:
    rounds = [each for result in probes.short for _, each in _rounds(result)]
    if not rounds:
        raise RequestError(
            "the drafter proposed nothing: the answers were too short, or the prompts are "
            "longer than it supports"
        )
    depths = [
        Depth(
            depth + 1,
            sum(len(each["proposed"]) > depth and each["accepted"] >= depth for each in rounds),
            sum(each["accepted"] > depth for each in rounds),
        )
        for depth in range(max(len(each["proposed"]) for each in rounds))
    ]
    contexts = by_context([*probes.short, *probes.long])
    wirings = compare([_scores(results) for results in probes.forced], rewirings)
    return Findings(
        depths=depths,
        tokens_per_round=1 + sum(depth.accepted for depth in depths) / len(rounds),
        contexts=contexts,
        collapses_from=_collapse(contexts),
        wirings=wirings,
        fix=max((each for each in wirings if each.better), key=lambda w: w.gain, default=None),
        near_nothing=depths[0].accepted < _NEAR_NOTHING * depths[0].reached,
    )


def _rounds(result: Result) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those with drafts, each with the number of tokens before it."""
    known = len(result.prompt_token_ids) + 1
    for each in result.trace or ():
        if each["proposed"]:
            yield known, each
        known += each["accepted"] + 1


def by_context(results: Sequence[Result]) -> list[Span]:
    """Lengths are pooled by powers of two, from 64 on."""
    pooled = defaultdict(list)
    for result in results:
        for known, each in _rounds(result):
            pooled[max(6, known.bit_length())].append(each["accepted"])
    return [
        Span(
            2 ** (bits - 1) if bits > 6 else 1,
            2**bits - 1,
            len(counts),
            sum(map(bool, counts)),
            1 + sum(counts) / len(counts),
        )
        for bits, counts in sorted(pooled.items())
    ]


def _collapse(spans: Sequence[Span]) -> int | None:
    """Where the first drafts fall to half of their best rate, even allowing for bad luck."""
    best = 0.0
    for span in spans:
        if rate_at_most(span.first_accepted, span.rounds) < best / 2:
            return span.first
        if span.rounds >= _SETTLED:
            best = max(best, span.rate)
    return None


def _scores(results: Sequence[Result]) -> Scores:
    return {
        (index, each["position"] + depth, depth): score
        for index, result in enumerate(results)
        for _, each in _rounds(result)
        for depth, score in enumerate(each["scores"])
        if score[0] != -math.inf
    }


def compare(scores: Sequence[Scores], rewirings: Mapping[str, dict[str, Any]]) -> list[Wiring]:
    """`scores` are the configured drafter's, then each rewiring's. Only shared drafts count."""
    keys = [key for key in scores[0] if all(key in each for each in scores)] if scores else []
    if not keys:
        return []
    table = np.array([[each[key] for key in keys] for each in scores])
    logprobs = np.fmax(table[..., 0], _LEAST_LOGPROB)  # which replaces NaN too
    places = [(prompt, position // _BLOCK) for prompt, position, _ in keys]
    blocks = np.unique(places, axis=0, return_inverse=True)[1].ravel()
    found, named = [], [("as configured", {}), *rewirings.items()]
    for (description, options), own, hits in zip(named, logprobs, table[..., 1], strict=True):
        gains = own - logprobs[0]
        gain, chance = float(gains.mean()), _p_value(np.bincount(blocks, gains))
        better = gain >= _LEAST_GAIN and chance < _FALSE_ALARMS / len(rewirings)
        means = float(own.mean()), float(hits.mean())
        found.append(Wiring(description, options, len(keys), *means, gain, chance, better))
    return found


def _p_value(gains: np.ndarray) -> float:
    """A one-sided sign-flip test: were the wirings alike, each gain might as well be a loss."""
    random, reached = np.random.default_rng(0), 0
    for _ in range(_FLIPS // 1000):
        flipped = random.random((1000, len(gains))) < 0.5
        reached += int(((flipped * gains).sum(1) <= 0).sum())  # the total did not fall
    return (1 + reached) / (1 + _FLIPS)

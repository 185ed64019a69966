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
_SUSPECT_P_VALUE = 0.05  # enough for a warning, though not to name a fix
_FLIPS = 20_000  # trials of the sign-flip test
_FLIPS_AT_ONCE = 1000
_LEAST_LOGPROB = -30.0  # a floor, so that one wild score cannot decide a comparison
_FIRST_SPAN_BITS = 6  # contexts shorter than 2^6 tokens are pooled as one span
_SETTLED = 32  # rounds; with fewer, a span of contexts is no yardstick for longer ones

# The log-probability of the target's token, and 1 if it came first, by prompt, position and depth.
Scores = dict[tuple[int, int, int], list[float]]
Round = dict[str, Any]  # an entry of `Result.trace`


@dataclass(frozen=True)
class Depth:
    """Acceptance counts at one depth of the draft chain, counted from 1."""

    depth: int
    reached: int  # drafts at this depth whose predecessors were all accepted
    accepted: int


@dataclass(frozen=True)
class Span:
    """Acceptance counts over a range of context lengths."""

    first: int  # context lengths, inclusive
    last: int
    rounds: int
    first_accepted: int  # rounds whose first draft was accepted
    tokens_per_round: float

    @property
    def rate(self) -> float:
        """The acceptance rate of first drafts."""
        return self.first_accepted / self.rounds


@dataclass(frozen=True)
class Wiring:
    """How well the drafter predicts the target's text under one wiring, with teacher forcing."""

    description: str
    options: dict[str, Any]
    scored: int  # drafts; a token outside the draft's vocabulary says nothing about wiring
    logprob: float  # of the target's tokens, on average
    top_1: float  # the share of them that the drafter ranked first
    gain: float  # in `logprob`, over the drafter as configured
    p_value: float  # of so large a gain by chance
    better: bool  # the gain is both large enough and significant

    @property
    def suspect(self) -> bool:
        """Whether more text might show that this wiring is better."""
        return self.gain >= _LEAST_GAIN and self.p_value < _SUSPECT_P_VALUE


@dataclass(frozen=True)
class Findings:
    """What `check` reports. Its fields, and those of its parts, are the JSON report's."""

    depths: list[Depth]
    tokens_per_round: float  # the target's own included
    contexts: list[Span]
    collapses_from: int | None  # the context length at which acceptance halves
    wirings: list[Wiring]  # the first is the drafter as configured
    fix: Wiring | None  # the best of the better wirings
    near_nothing: bool  # hardly any first drafts were accepted

    @property
    def passed(self) -> bool:
        return not (self.fix or self.near_nothing)


def diagnose(probes: Probes, rewirings: Mapping[str, dict[str, Any]]) -> Findings:
    """Judge a drafter by its probes. `rewirings` has the other wirings' options, by name."""
    rounds = [entry for result in probes.short for _, entry in _rounds(result)]
    if not rounds:
        raise RequestError(
            "the drafter proposed nothing: the answers were too short, or the prompts are "
            "longer than it supports"
        )
    depths = [
        Depth(
            depth=depth + 1,
            reached=sum(
                len(entry["proposed"]) > depth and entry["accepted"] >= depth for entry in rounds
            ),
            accepted=sum(entry["accepted"] > depth for entry in rounds),
        )
        for depth in range(max(len(entry["proposed"]) for entry in rounds))
    ]
    contexts = by_context([*probes.short, *probes.long])
    wirings = compare([_scores(results) for results in probes.forced], rewirings)
    better = [wiring for wiring in wirings if wiring.better]
    return Findings(
        depths=depths,
        tokens_per_round=1 + sum(depth.accepted for depth in depths) / len(rounds),
        contexts=contexts,
        collapses_from=_collapse(contexts),
        wirings=wirings,
        fix=max(better, key=lambda wiring: wiring.gain, default=None),
        near_nothing=depths[0].accepted < _NEAR_NOTHING * depths[0].reached,
    )


def _rounds(result: Result) -> Iterator[tuple[int, Round]]:
    """A result's rounds that had drafts, each with the number of tokens before it."""
    known = len(result.prompt_token_ids) + 1
    for entry in result.trace or ():
        if entry["proposed"]:
            yield known, entry
        known += entry["accepted"] + 1


def by_context(results: Sequence[Result]) -> list[Span]:
    """Acceptance by context length. Lengths are pooled by powers of two, from 64 on."""
    pooled = defaultdict(list)
    for result in results:
        for known, entry in _rounds(result):
            pooled[max(_FIRST_SPAN_BITS, known.bit_length())].append(entry["accepted"])
    return [
        Span(
            first=2 ** (bits - 1) if bits > _FIRST_SPAN_BITS else 1,
            last=2**bits - 1,
            rounds=len(counts),
            first_accepted=sum(map(bool, counts)),
            tokens_per_round=1 + sum(counts) / len(counts),
        )
        for bits, counts in sorted(pooled.items())
    ]


def _collapse(spans: Sequence[Span]) -> int | None:
    """The context length where first drafts fall to half their best rate, allowing for bad luck."""
    best = 0.0
    for span in spans:
        if rate_at_most(span.first_accepted, span.rounds) < best / 2:
            return span.first
        if span.rounds >= _SETTLED:
            best = max(best, span.rate)
    return None


def _scores(results: Sequence[Result]) -> Scores:
    """The scores of a teacher-forced run, but for tokens outside the draft's vocabulary."""
    return {
        (index, entry["position"] + depth, depth): score
        for index, result in enumerate(results)
        for _, entry in _rounds(result)
        for depth, score in enumerate(entry["scores"])
        if score[0] != -math.inf
    }


def compare(scores: Sequence[Scores], rewirings: Mapping[str, dict[str, Any]]) -> list[Wiring]:
    """Test each rewiring against the drafter as configured.

    `scores` are the configured drafter's, then each rewiring's. Only shared drafts count.
    """
    keys = [key for key in scores[0] if all(key in run for run in scores)] if scores else []
    if not keys:
        return []
    table = np.array([[run[key] for key in keys] for run in scores])
    logprobs = np.fmax(table[..., 0], _LEAST_LOGPROB)  # which replaces NaN too
    places = [(prompt, position // _BLOCK) for prompt, position, _ in keys]
    blocks = np.unique(places, axis=0, return_inverse=True)[1].ravel()
    named = [("as configured", {}), *rewirings.items()]
    found = []
    for (description, options), tried, hits in zip(named, logprobs, table[..., 1], strict=True):
        gains = tried - logprobs[0]
        gain = float(gains.mean())
        p_value = _p_value(np.bincount(blocks, gains))
        found.append(
            Wiring(
                description=description,
                options=options,
                scored=len(keys),
                logprob=float(tried.mean()),
                top_1=float(hits.mean()),
                gain=gain,
                p_value=p_value,
                better=gain >= _LEAST_GAIN and p_value < _FALSE_ALARMS / len(rewirings),
            )
        )
    return found


def _p_value(gains: np.ndarray) -> float:
    """A one-sided sign-flip test: were the wirings alike, each gain might as well be a loss."""
    random = np.random.default_rng(0)
    reached = 0
    for _ in range(_FLIPS // _FLIPS_AT_ONCE):
        flipped = random.random((_FLIPS_AT_ONCE, len(gains))) < 0.5
        reached += int(((flipped * gains).sum(1) <= 0).sum())  # the total did not fall
    return (1 + reached) / (1 + _FLIPS)

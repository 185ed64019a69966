"""Summarising a benchmark's trials as the rows of its report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median, quantiles
from typing import Any

from dist_specdec.tools.bench.pairing import Comparison, compare
from dist_specdec.tools.bench.pooling import pooled_alpha, pooled_tau
from dist_specdec.tools.bench.sweep import PLAIN, Arm, Trial

FORMAT = 1  # the JSON report's version
ALL = "all"  # the category that pools every prompt
PARTS = ("draft", "verify", "collectives", "driver")  # of a round's time, as `Stats` has them


@dataclass(frozen=True)
class Row:
    """One arm's results at one concurrency in one category. Its fields are the JSON report's."""

    draft: str | None
    chain: int | str
    concurrency: int
    category: str
    tokens_per_s: float  # alone, of decoding; concurrent, of the whole set, prefill included
    quartiles: (
        tuple[float, float] | None
    )  # the lower and upper of those rates, if there are several
    speedup: float | None  # over plain decoding, as a ratio of medians
    paired: Comparison | None  # with plain decoding, trial by trial
    ttft_s: float
    tau: float  # tokens emitted per round
    alpha: list[float]  # acceptance rates, by depth
    identical: int  # requests whose tokens equal plain decoding's
    requests: int
    round_ms: dict[str, float]  # by each of PARTS
    weight_gb_per_s: float  # the target's matrices over its pass's time


def summarise(trials: Sequence[Trial], weight_bytes: int) -> list[Row]:
    """A row for each concurrency, category and arm.

    Rates and times are medians. Sets of several prompts mix categories, so have only `ALL`.
    """
    cells: defaultdict[tuple[int, str], defaultdict[Arm, list[Trial]]]
    cells = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        size = len(trial.entries)
        category = trial.entries[0].category
        for name in dict.fromkeys([ALL, category] if size == 1 and category else [ALL]):
            cells[size, name][trial.arm].append(trial)
    return [
        _row(arm_trials, by_arm[PLAIN], category, weight_bytes)
        for (_, category), by_arm in cells.items()
        for arm_trials in by_arm.values()
    ]


def raw_trials(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Every trial's measurements, for the JSON report."""
    return [
        {
            "draft": trial.arm.draft,
            "chain": trial.arm.chain,
            "seconds": trial.seconds,
            "requests": [
                {
                    "line": entry.line,
                    "prompt_tokens": len(result.prompt_token_ids),
                    "tokens": len(result.token_ids),
                    "identical": same,
                    "stats": asdict(result.stats),
                }
                for entry, result, same in zip(
                    trial.entries, trial.results, trial.identical, strict=True
                )
            ],
        }
        for trial in trials
    ]


def _rates(trials: Sequence[Trial]) -> list[float]:
    """The tokens a second of the trials that have a rate."""
    return [trial.tokens_per_s for trial in trials if trial.tokens_per_s is not None]


def _quartiles(rates: Sequence[float]) -> tuple[float, float] | None:
    if len(rates) < 2:
        return None
    lower, _, upper = quantiles(rates, method="inclusive")
    return lower, upper


def _row(trials: Sequence[Trial], plain: Sequence[Trial], category: str, weight_bytes: int) -> Row:
    rate = median(_rates(trials) or [0])
    plain_rate = median(_rates(plain) or [0])
    stats = [result.stats for trial in trials for result in trial.results]
    round_ms = {
        part: median([1e3 * getattr(s, f"{part}_s") / s.rounds for s in stats if s.rounds] or [0])
        for part in PARTS
    }
    pass_ms = round_ms["verify"] + round_ms["collectives"]
    return Row(
        draft=trials[0].arm.draft,
        chain=trials[0].arm.chain,
        concurrency=len(trials[0].entries),
        category=category,
        tokens_per_s=rate,
        quartiles=_quartiles(_rates(trials)),
        speedup=rate / plain_rate if plain_rate else None,
        paired=None if trials[0].arm == PLAIN else compare(trials, plain),
        ttft_s=median(request.ttft_s for request in stats),
        tau=pooled_tau(stats),
        alpha=pooled_alpha(stats),
        identical=sum(sum(trial.identical) for trial in trials),
        requests=len(stats),
        round_ms=round_ms,
        weight_gb_per_s=weight_bytes / pass_ms / 1e6 if pass_ms else 0.0,
    )

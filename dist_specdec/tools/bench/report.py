"""From trials to the rows of a report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from dist_specdec.tools.bench.pooling import pooled_alpha, pooled_tau
from dist_specdec.tools.bench.sweep import PLAIN, Arm, Trial

FORMAT = 1
ALL = "all"
PARTS = ("draft", "verify", "collectives", "driver")


@dataclass(frozen=True)
class Row:
    draft: str | None
    chain: int | str
    concurrency: int
    category: str
    tokens_per_s: float  # alone, of decoding; concurrent, of the whole set, prefill included
    speedup: float | None
    ttft_s: float
    tau: float
    alpha: list[float]
    identical: int
    requests: int
    round_ms: dict[str, float]
    weight_gb_per_s: float  # the target's matrices over its pass's time


def summarise(trials: Sequence[Trial], weight_bytes: int) -> list[Row]:
    """Rates and times are medians. Sets of several prompts mix categories, so have only `ALL`."""
    cells: defaultdict[tuple[int, str], defaultdict[Arm, list[Trial]]]
    cells = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        size, category = len(trial.entries), trial.entries[0].category
        for name in dict.fromkeys([ALL, category] if size == 1 and category else [ALL]):
            cells[size, name][trial.arm].append(trial)
    return [
        _row(own, _rate(by_arm[PLAIN]), category, weight_bytes)
        for (_, category), by_arm in cells.items()
        for own in by_arm.values()
    ]


def raw_trials(trials: Sequence[Trial]) -> list[dict[str, Any]]:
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


def _rate(trials: Sequence[Trial]) -> float:
    if len(trials[0].entries) > 1:
        return median(sum(len(r.token_ids) for r in t.results) / t.seconds for t in trials)
    stats = [trial.results[0].stats for trial in trials]
    return median([each.decode_tokens_per_s for each in stats if each.rounds] or [0])


def _row(trials: Sequence[Trial], plain_rate: float, category: str, weight_bytes: int) -> Row:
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
        tokens_per_s=_rate(trials),
        speedup=_rate(trials) / plain_rate if plain_rate else None,
        ttft_s=median(each.ttft_s for each in stats),
        tau=pooled_tau(stats),
        alpha=pooled_alpha(stats),
        identical=sum(sum(trial.identical) for trial in trials),
        requests=len(stats),
        round_ms=round_ms,
        weight_gb_per_s=weight_bytes / pass_ms / 1e6 if pass_ms else 0.0,
    )

"""What a change costs: this checkout's times over another's, from runs that take turns.

    git worktree add ../before HEAD~1
    python benchmarks/against_checkout.py ../before CONFIG.yaml [TURNS]

In a turn, each checkout starts an engine in a new process and times every case. One engine is
loaded at a time. A case's figure is the median of the turns' ratios, so drift cancels. Its interval
is that median's 95% bootstrap interval.
"""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import Any

Cases = dict[str, dict[str, Any]]  # requests, by name

PROMPT = "Explain how a suspension bridge carries its load."
LONG_PROMPT = list(range(1000, 1256))  # token ids
CASES = {
    "a plain step": {"prompt": PROMPT, "chain": 0, "max_tokens": 13},
    "a round of 3 drafts": {"prompt": PROMPT, "chain": 3, "max_tokens": 21},
    f"a prefill of {len(LONG_PROMPT)}": {"prompt": LONG_PROMPT, "chain": 0, "max_tokens": 1},
}
REPEATS = 4  # of a case in a turn. The fastest counts: it is warm, and the least disturbed


def seconds(engine: Any, request: dict[str, Any]) -> float:
    """A request's time a round, or its prefill's if it has no rounds."""
    stats = engine.generate(**request, ignore_eos=True).stats
    in_rounds = stats.draft_s + stats.verify_s + stats.collectives_s + stats.driver_s
    return in_rounds / stats.rounds if stats.rounds else stats.ttft_s


def time_cases(checkout: Path, config: Path, cases: Cases) -> list[float]:
    """Each case's seconds. The process must not have imported the package yet."""
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)  # for the ranks
    os.chdir(checkout)  # Ray's actors look here first
    import dist_specdec

    assert Path(dist_specdec.__file__).is_relative_to(checkout)
    with dist_specdec.start(config=config, prefix_cache=False) as engine:
        repeats = [[seconds(engine, request) for request in cases.values()] for _ in range(REPEATS)]
    return [min(times) for times in zip(*repeats, strict=True)]


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    ratios = [here / there for here, there in zip(ours, theirs, strict=True)]
    resampled = [median(random.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = quantiles(resampled, n=40)
    times = f"{1e3 * median(ours):8.1f} ms {1e3 * median(theirs):8.1f} ms"
    print(f"{name:20} {times}  {median(ratios):.3f} ({low:.3f} to {high:.3f})")


def compare(other: Path, config: Path, turns: int, cases: Cases) -> None:
    """Time the cases here and in the `other` checkout, and print their ratios."""
    checkouts = [Path(__file__).resolve().parents[1], other.resolve()]
    times: list[list[list[float]]] = [[], []]  # by checkout, turn and case
    for turn in range(turns):
        for side in (turn % 2, 1 - turn % 2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(time_cases, checkouts[side], config.resolve(), cases)
                times[side].append(job.result())
            shown = " ".join(f"{1e3 * taken:.1f}" for taken in times[side][-1])
            print(f"turn {turn}, {checkouts[side].name}: {shown} ms", file=sys.stderr)
    print(f"{'':20} {'here':>11} {'there':>11}  ratio")
    for case, name in enumerate(cases):
        report(name, *([turn[case] for turn in side] for side in times))


def main(other: str, config: str, turns: str = "12") -> None:
    compare(Path(other), Path(config), int(turns), CASES)


if __name__ == "__main__":
    main(*sys.argv[1:])

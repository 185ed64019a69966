"""What a change costs: this checkout's times over another's, from runs that take turns.

    git worktree add ../before HEAD~1
    python benchmarks/against_checkout.py ../before CONFIG.yaml [TURNS]

Each checkout keeps an engine loaded, in a process of its own. A case's figure is the median of the
ratios within a turn, so drift cancels. Its interval is that median's 95% bootstrap interval.
"""

import multiprocessing
import os
import random
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

PROMPT = "Explain how a suspension bridge carries its load."
LONG_PROMPT = list(range(1000, 1256))  # token ids
CASES = {
    "a plain step": {"prompt": PROMPT, "chain": 0, "max_tokens": 17},
    "a round of 3 drafts": {"prompt": PROMPT, "chain": 3, "max_tokens": 25},
    f"a prefill of {len(LONG_PROMPT)}": {"prompt": LONG_PROMPT, "chain": 0, "max_tokens": 1},
}


def serve(checkout: Path, config: str, pipe: Connection) -> None:
    """Answer each request with its seconds a round, or of its prefill if it has no rounds."""
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)  # for the ranks
    import dist_specdec

    assert Path(dist_specdec.__file__).is_relative_to(checkout)
    with dist_specdec.start(config=config, prefix_cache=False) as engine:
        for request in iter(pipe.recv, None):
            stats = engine.generate(**request, ignore_eos=True).stats
            in_rounds = stats.draft_s + stats.verify_s + stats.collectives_s + stats.driver_s
            pipe.send(in_rounds / stats.rounds if stats.rounds else stats.ttft_s)


def seconds(pipe: Connection, request: dict[str, Any]) -> float:
    pipe.send(request)
    return pipe.recv()


def report(name: str, times: list[tuple[float, float]]) -> None:
    ratios = [ours / theirs for ours, theirs in times]
    resampled = [median(random.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = quantiles(resampled, n=40)
    ours, theirs = (1e3 * median(column) for column in zip(*times, strict=True))
    interval = f"{low:.3f} to {high:.3f}"
    print(f"{name:20} {ours:8.1f} ms {theirs:8.1f} ms  {median(ratios):.3f} ({interval})")


def main(other: str, config: str, turns: str = "30") -> None:
    context, pipes = multiprocessing.get_context("spawn"), []
    for checkout in (Path(__file__).parents[1], Path(other)):
        pipe, far_end = context.Pipe()
        context.Process(target=serve, args=(checkout.resolve(), config, far_end)).start()
        far_end.close()
        pipes.append(pipe)
        for request in CASES.values():  # loads and warms up
            seconds(pipe, request)
    print(f"{'':20} {'here':>11} {'there':>11}  ratio")
    for name, request in CASES.items():
        times = []
        for turn in range(int(turns)):
            taken = {pipe: seconds(pipe, request) for pipe in pipes[:: -1 if turn % 2 else 1]}
            times.append((taken[pipes[0]], taken[pipes[1]]))
        report(name, times)
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main(*sys.argv[1:])

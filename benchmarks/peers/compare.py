"""Time dist_specdec beside its peers on the same prompts: greedy, batch 1.

One engine is in memory at a time. The prompts are dealt into turns, and in each turn every engine
is loaded and answers that turn's. The engines' order changes with the turn, so that a machine whose
speed drifts treats them alike. Linux only; needs psutil and transformers.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from contestants import Contestant
from launching import common_parser, log, run, started
from process import Worker, WorkerError
from prompts import Prompt, load_prompts
from results import Run, report, summarize

FORMAT_VERSION = 1
WARM_UP_TOKENS = 8


class Heat(NamedTuple):
    """One answer to be timed."""

    contestant: Contestant
    prompt: Prompt
    repeat: int


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="JSON results")
    add("--prompts", type=int, default=13)
    add("--repeats", type=int, default=1)
    add("--turns", type=int, default=2, help="more follow drift better, but load more often")
    add("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    counts = options.prompts, options.repeats, options.turns, options.max_tokens, options.threads
    if min(counts) < 1:
        parser.error("--prompts, --repeats, --turns, --max-tokens and --threads must be at least 1")
    if len({each.name for each in options.contestants}) < len(options.contestants):
        parser.error("a contestant is named twice")
    return options


def schedule(options: argparse.Namespace, prompts: list[Prompt]) -> Iterator[Heat]:
    """Every answer, in the order in which they are timed.

    Each second turn reverses the one before it, which cancels a steady drift, and each pair of
    turns starts with another engine. Contestants who share an engine alternate prompt by prompt.
    """
    by_worker = defaultdict(list)
    for contestant in options.contestants:
        by_worker[contestant.worker_name].append(contestant)
    questions = list(product(range(options.repeats), prompts))
    for turn in range(options.turns):
        workers = _rotated(list(by_worker.values()), turn // 2)
        for sharing in reversed(workers) if turn % 2 else workers:
            for place, (repeat, prompt) in enumerate(questions[turn :: options.turns]):
                for contestant in _rotated(sharing, turn + place):
                    yield Heat(contestant, prompt, repeat)


def _rotated(items: list[Any], places: int) -> list[Any]:
    first = places % len(items)
    return items[first:] + items[:first]


def ask(worker: Worker, contestant: Contestant, ids: list[int], max_tokens: int) -> dict[str, Any]:
    request = {"prompt_token_ids": ids, "max_tokens": max_tokens, "chain": contestant.chain}
    return worker.ask(request | {"settings": contestant.request_settings})


def warm_up(worker: Worker, heats: list[Heat], ids: list[int]) -> None:
    """Run each contestant once, and one of them twice: a compiler may specialise on a length."""
    ask(worker, heats[0].contestant, ids[-8:], WARM_UP_TOKENS)
    for contestant in {heat.contestant.name: heat.contestant for heat in heats}.values():
        ask(worker, contestant, ids[-24:], WARM_UP_TOKENS)


def time_heat(worker: Worker, heat: Heat, max_tokens: int) -> Run:
    reply = ask(worker, heat.contestant, heat.prompt.token_ids, max_tokens)
    timed = Run(heat.contestant.name, heat.prompt.question_id, heat.repeat, **reply)
    log(
        f"question {timed.question_id}, {timed.contestant}: {len(timed.token_ids)} tokens, "
        f"TTFT {timed.ttft_s:.2f} s, {timed.decode_tokens_per_s or 0:.1f} tokens/s"
    )
    return timed


def race(
    options: argparse.Namespace, prompts: list[Prompt]
) -> tuple[list[Run], dict[str, dict[str, Any]]]:
    """The timed answers, and what is known of each worker from the last time it was loaded."""
    runs, facts = [], {}
    visits = groupby(schedule(options, prompts), lambda heat: heat.contestant.worker_name)
    for name, visit in visits:
        heats = list(visit)
        with started(heats[0].contestant, options) as worker:
            facts[name] = worker.wait_until_loaded()
            warm_up(worker, heats, prompts[-1].token_ids)
            runs += [time_heat(worker, heat, options.max_tokens) for heat in heats]
            facts[name]["memory_gib"] = worker.memory_gib()
    return runs, facts


def compare(options: argparse.Namespace) -> None:
    prompts = load_prompts(options.questions, options.prompts, options.target)
    needed = max(len(prompt.token_ids) for prompt in prompts) + options.max_tokens
    if needed > options.max_seq_len:
        raise WorkerError(f"these prompts need --max-seq-len {needed} or more")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    runs, facts = race(options, prompts)
    summaries = summarize(options.contestants, prompts, runs)
    recorded = ("target", "draft", "max_tokens", "max_seq_len", "threads", "repeats", "turns")
    document = {
        "format_version": FORMAT_VERSION,
        "options": {name: getattr(options, name) for name in recorded},
        "workers": facts,
        "summary": [asdict(summary) for summary in summaries],
        "prompts": [asdict(prompt) for prompt in prompts],
        "runs": [asdict(each) for each in runs],
    }
    options.output.write_text(json.dumps(document) + "\n")
    print(report(summaries, prompts))


if __name__ == "__main__":
    run(compare, parse_options())

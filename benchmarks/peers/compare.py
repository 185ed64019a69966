"""Time dist_specdec beside its peers on the same prompts: greedy, batch 1, bf16 target.

All workers stay loaded and take turns prompt by prompt, in rotating order, so that a machine
whose speed drifts treats them alike. Linux only; needs psutil and transformers.
"""

import argparse
import json
import re
import signal
import sys
from contextlib import ExitStack
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from contestants import Contestant
from process import Worker, WorkerError
from prompts import Prompt, load_prompts
from results import Run, summarize, table

FORMAT_VERSION = 1
WARM_UP_TOKENS = 24


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="JSON Lines in Spec-Bench's format")
    add("contestants", nargs="+", type=Contestant.parse, help=Contestant.__doc__)
    add("--peers", type=Path, required=True, help="the folder given to setup.sh")
    add("--output", type=Path, required=True, help="JSON results; worker logs go to PEERS/logs")
    add("--python", default=sys.executable, help="the interpreter that has dist_specdec")
    add("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="as given to setup.sh")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as given to setup.sh")
    add("--prompts", type=int, default=13)
    add("--repeats", type=int, default=1)
    add("--max-tokens", type=int, default=128)
    add("--max-seq-len", type=int, default=2048)
    add("--threads", type=int, default=2)
    options = parser.parse_args()
    if min(options.prompts, options.repeats, options.max_tokens, options.threads) < 1:
        parser.error("--prompts, --repeats, --max-tokens and --threads must be at least 1")
    if len({each.name for each in options.contestants}) < len(options.contestants):
        parser.error("a contestant is named twice")
    return options


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def ask(worker: Worker, contestant: Contestant, ids: list[int], max_tokens: int) -> dict[str, Any]:
    request = {"prompt_token_ids": ids, "max_tokens": max_tokens, "chain": contestant.chain}
    return worker.ask(request)


def start_workers(
    options: argparse.Namespace, prompts: list[Prompt], stack: ExitStack
) -> tuple[dict[str, Worker], dict[str, dict[str, Any]]]:
    """Load and warm up the workers one at a time; return them and what is known of each."""
    logs = options.peers / "logs"
    logs.mkdir(exist_ok=True)
    workers, facts = {}, {}
    for contestant in options.contestants:
        name = contestant.worker_name
        if name not in workers:
            log(f"starting {name}")
            path = logs / (re.sub(r"[^\w.-]", "_", name) + ".log")
            workers[name] = Worker(contestant.command(options), contestant.environment, path)
            stack.callback(workers[name].close)
            facts[name] = workers[name].wait_until_loaded()
        # Two lengths, because a compiler may specialise on the first shape it sees.
        for ids in (prompts[-1].token_ids[-16:], prompts[-1].token_ids[-48:]):
            ask(workers[name], contestant, ids, WARM_UP_TOKENS)
    return workers, facts


def race(
    options: argparse.Namespace, prompts: list[Prompt], workers: dict[str, Worker]
) -> list[Run]:
    runs = []
    for turn, (repeat, prompt) in enumerate(product(range(options.repeats), prompts)):
        first = turn % len(options.contestants)
        for contestant in options.contestants[first:] + options.contestants[:first]:
            worker = workers[contestant.worker_name]
            reply = ask(worker, contestant, prompt.token_ids, options.max_tokens)
            run = Run(contestant.name, prompt.question_id, repeat, **reply)
            log(
                f"question {run.question_id}, {run.contestant}: {len(run.token_ids)} tokens, "
                f"TTFT {run.ttft_s:.2f} s, {run.decode_tokens_per_s or 0:.1f} tokens/s"
            )
            runs.append(run)
    return runs


def compare(options: argparse.Namespace) -> None:
    prompts = load_prompts(options.questions, options.prompts, options.target)
    needed = max(len(prompt.token_ids) for prompt in prompts) + options.max_tokens
    if needed > options.max_seq_len:
        raise WorkerError(f"these prompts need --max-seq-len {needed} or more")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        workers, facts = start_workers(options, prompts, stack)
        runs = race(options, prompts, workers)
        for name, worker in workers.items():
            facts[name]["memory_gib"] = worker.memory_gib()
    summaries = summarize(options.contestants, runs)
    print(table(summaries))
    recorded = ("target", "draft", "max_tokens", "max_seq_len", "threads", "repeats")
    document = {
        "format_version": FORMAT_VERSION,
        "options": {name: getattr(options, name) for name in recorded},
        "workers": facts,
        "summary": [asdict(summary) for summary in summaries],
        "prompts": [asdict(prompt) for prompt in prompts],
        "runs": [asdict(run) for run in runs],
    }
    options.output.write_text(json.dumps(document) + "\n")


def main() -> None:
    options = parse_options()
    # Leaving by an exception runs the clean-up, which the default handlers would skip.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        compare(options)
    except (WorkerError, OSError) as error:
        log(f"error: {error}")
        sys.exit(2)


if __name__ == "__main__":
    main()

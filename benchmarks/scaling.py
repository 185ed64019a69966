"""How the engine scales with concurrent requests, context length and requests served.

    python benchmarks/scaling.py [throughput] [driver] [memory]

Throughput is measured on a real model. The other two use the tiny test checkpoint, whose passes are
short enough for the driver's share to show.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil

import dist_specdec

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"
TOPICS = ["rain", "bread", "chess", "volcanoes", "trains", "bees", "glass", "sleep"]
PROMPTS = [f"{ask} {topic}." for ask in ("Explain", "Write a story about") for topic in TOPICS]


def interleaved(cases: dict[Any, Callable[[], float]], repeats: int) -> dict[Any, float]:
    """Each case's median, after a warm-up. Taking turns spreads drift over all of them."""
    turns = [{name: run() for name, run in cases.items()} for _ in range(1 + repeats)]
    return {name: median(turn[name] for turn in turns[1:]) for name in cases}


def start_tiny(args: argparse.Namespace, **options: Any) -> dist_specdec.Engine:
    target, draft = CHECKPOINTS / "gemma4-tiny", CHECKPOINTS / "gemma4-tiny-eagle3"
    return dist_specdec.start(target, draft=draft, chain=3, runtime=args.runtime, **options)


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(400, 1000), k=length)


def throughput(args: argparse.Namespace) -> None:
    options = {"draft": args.draft, "runtime": args.runtime, "prefix_cache": False}
    with dist_specdec.start(args.target, **options) as engine:

        def tokens_per_s(count: int) -> float:
            began = time.perf_counter()
            results = engine.generate_many(PROMPTS[:count], max_tokens=128, ignore_eos=True)
            return sum(len(each.token_ids) for each in results) / (time.perf_counter() - began)

        rates = interleaved({n: partial(tokens_per_s, n) for n in (1, 16)}, args.repeats)
    print("requests  tokens/s, prefill included")
    for count, rate in rates.items():
        print(f"{count:8}  {rate:8.1f}  {rate / rates[1]:.2f}x")


def driver(args: argparse.Namespace) -> None:
    batches, contexts = (1, 4, 16, 64), (300, 3000)
    with start_tiny(args, max_batch=max(batches)) as engine:

        def microseconds(batch: int, context: int) -> float:
            # One prompt, cached by the warm-up, lets the whole batch start decoding together.
            prompts = [random_prompt(random.Random(0), context)] * batch
            results = engine.generate_many(prompts, max_tokens=128, ignore_eos=True)
            return 1e6 * mean(each.stats.driver_s / each.stats.rounds for each in results)

        cases = {(b, c): partial(microseconds, b, c) for b in batches for c in contexts}
        times = interleaved(dict(cases), args.repeats)
    print(f"   batch  driver microseconds per round, at contexts of {contexts}")
    for batch in batches:
        short, long = (times[batch, context] for context in contexts)
        print(f"{batch:8}  {short:8.0f}  {long:8.0f}  {long / short:.2f}x")


def memory(args: argparse.Namespace) -> None:
    rng, process = random.Random(0), psutil.Process()
    # KV memory is resident only once written, so the pool is small enough for the warm-up to fill.
    with start_tiny(args, kv_cache_memory="16MiB") as engine:
        print("requests  resident MiB  Python objects")
        for served in range(0, 1001, 200):
            for _ in range(10):
                prompts = [random_prompt(rng, rng.randint(5, 90)) for _ in range(20)]
                for prompt in prompts[:2]:
                    next(engine.stream(prompt))  # and abandon it
                engine.generate_many(
                    prompts[2:], max_tokens=16, temperature=1, frequency_penalty=0.5, logprobs=2
                )
            gc.collect()
            family = [process, *process.children(recursive=True)]
            resident = sum(each.memory_info().rss for each in family) / 2**20
            print(f"{served:8}  {resident:12.1f}  {len(gc.get_objects()):14}")


def main() -> None:
    parts = {part.__name__: part for part in (throughput, driver, memory)}
    parser = argparse.ArgumentParser(description="Measure how the engine scales.")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="the target's drafter; none by default")
    parser.add_argument("--runtime", default="local", choices=["local", "ray"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()

"""What a second replica gives: throughput, cache hits for chats, and the pause when a rank dies.

    python benchmarks/replicas.py --target MODEL [--turns 5]

An engine of one replica and an engine of two stay loaded side by side, and take turns. Every
replica has one thread, so the host needs two idle cores.
"""

import argparse
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import dist_specdec
from dist_specdec import Engine

MAX_BATCH = 8
SYSTEM = "You are a helpful assistant. Answer in plain words, and keep your answers short."
TOPICS = ["rain", "chess", "bread", "Saturn", "violins", "glaciers", "taxes", "bees"]
ASKS = ["Tell me about {}.", "Write a poem about {}.", "List facts on {}.", "Why study {}?"]


def throughput(engine: Engine, seed: int) -> float:
    """Tokens a second, for enough requests to fill the batches of two replicas twice."""
    chance = random.Random(seed)
    prompts = [chance.choices(range(100, 500), k=16) for _ in range(4 * MAX_BATCH)]
    began = time.perf_counter()
    results = engine.generate_many(prompts, max_tokens=32, ignore_eos=True)
    return sum(len(result.token_ids) for result in results) / (time.perf_counter() - began)


def second_turn_hits(engine: Engine) -> list[bool]:
    """For chats that run side by side, whether the second turn found the whole first prompt cached.

    The system prompt alone, which every replica has, does not count as a hit.
    """

    def chat(question: str) -> bool:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        first = engine.generate(messages, max_tokens=32, ignore_eos=True)
        messages.append({"role": "assistant", "content": first.text})
        second = engine.generate([*messages, {"role": "user", "content": "Go on."}], max_tokens=4)
        return second.stats.cached_tokens >= len(first.prompt_token_ids)

    questions = [ask.format(topic) for ask, topic in itertools.product(ASKS, TOPICS)]
    with ThreadPoolExecutor(MAX_BATCH + MAX_BATCH // 2) as pool:
        return list(pool.map(chat, questions))


def pause(engine: Engine, victim: str) -> float:
    """The longest gap in a short stream, whose rank or driver is killed after its 16th token."""
    while any(replica.state != "ready" for replica in engine.status().replicas):
        time.sleep(0.1)
    params = {"max_tokens": 48, "ignore_eos": True}
    expected = engine.generate("Tell me a story.", **params).token_ids
    stream = engine.stream("Tell me a story.", **params)
    arrivals = [time.perf_counter() for _ in itertools.islice(stream, 16)]
    [busy] = [replica for replica in engine.status().replicas if replica.running]
    psutil.Process(busy.ranks[0].pid if victim == "rank" else busy.driver_pids[0]).kill()
    arrivals += [time.perf_counter() for _ in stream]
    assert stream.result and stream.result.token_ids == expected
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--target", required=True)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    options = {"threads": 1, "device": "cpu", "max_batch": MAX_BATCH, "max_restarts": 1000}
    with (
        dist_specdec.start(args.target, **options) as one,
        dist_specdec.start(args.target, replicas=2, **options) as two,
    ):
        turns = [(throughput(one, seed), throughput(two, seed)) for seed in range(1 + args.turns)]
        singles, doubles = map(list, zip(*turns[1:], strict=True))  # the first warms up
        print(f"Tokens/s: one replica {spread(singles)}, two {spread(doubles)}")
        print(f"Ratio: {spread([double / single for single, double in turns[1:]])}")
        hits = second_turn_hits(two)
        print(f"Second turns that hit the cache: {sum(hits)} of {len(hits)}")
        for victim in ("rank", "driver"):
            for name, engine in ("one replica", one), ("two replicas", two):
                pauses = [pause(engine, victim) for _ in range(args.turns)]
                print(
                    f"Pause in seconds for a killed {victim}, {name}: {spread(pauses)}", flush=True
                )


if __name__ == "__main__":
    main()

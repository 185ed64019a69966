"""Kill and pause an engine's processes at random, under open streams that must not notice.

    python benchmarks/soak.py --target MODEL [--draft DRAFTER] [--faults 200] [--seed 0]

It starts two replicas on an embedded Ray. Every stream is compared with the same request on the
undisturbed engine: tokens, text and log-probabilities. It exits 1 at the first difference or error.
Memory is read every so often, with all processes up.
"""

import argparse
import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import dist_specdec

STREAMS = 16
STEP_TIMEOUT_S = 5
PATIENCE_S = 300  # for the engine to be whole again
SAMPLINGS = [
    {},
    {"temperature": 1.0, "logprobs": 1},
    {"frequency_penalty": 0.5},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2},
]
VICTIMS = ["rank", "rank", "driver", "replica"]
# A pause ends by itself, early or late. A freeze lasts until the engine replaces the process.
FAULTS = ["kill", "kill", "kill", "pause", "pause", "freeze"]
IN_RECOVERY = 0.5  # the share of faults that do not wait for the last one to be mended

Request = dict[str, Any]


class Streams:
    """Readers that keep `STREAMS` streams open, and check each against its undisturbed answer."""

    def __init__(self, engine: dist_specdec.Engine, tokens: int) -> None:
        chance = random.Random(0)
        self._engine = engine
        self._requests: list[Request] = [
            {
                "prompt": [2, *chance.choices(range(10, 500), k=chance.randrange(10, 100))],
                "max_tokens": chance.randrange(tokens // 2, tokens),
                "ignore_eos": True,
                "seed": index,
                **SAMPLINGS[index % len(SAMPLINGS)],
            }
            for index in range(STREAMS)
        ]
        self._expected = engine.generate_many(self._requests)
        self._stopping = threading.Event()
        self.tokens = [0] * STREAMS  # by reader
        self.resumptions: list[int] = []  # of each finished stream

    def __enter__(self) -> "Streams":
        self._pool = ThreadPoolExecutor(STREAMS)
        self._readers = [self._pool.submit(self._read, index) for index in range(STREAMS)]
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stopping.set()
        if failure:
            self._engine.close()  # the readers may be stuck
        self._pool.shutdown()
        if not failure:
            self.check()

    def check(self) -> None:
        """Raise what ended a reader, if anything has."""
        for reader in self._readers:
            if reader.done():
                reader.result()

    def _read(self, reader: int) -> None:
        for turn in itertools.takewhile(lambda _: not self._stopping.is_set(), itertools.count()):
            index = (reader + turn) % STREAMS
            deltas = []
            for delta in self._engine.stream(**self._requests[index]):
                deltas.append(delta)
                self.tokens[reader] += len(delta.token_ids)
            result, expected = deltas[-1].result, self._expected[index]
            assert result
            streamed = (
                [token for delta in deltas for token in delta.token_ids],
                "".join(delta.text for delta in deltas),
                [each for delta in deltas for each in delta.logprobs or ()] or None,
            )
            assert streamed == (expected.token_ids, expected.text, expected.logprobs), index
            assert streamed == (result.token_ids, result.text, result.logprobs), index
            self.resumptions.append(result.stats.preemptions)


class Saboteur:
    """Inflicts faults on the processes of an engine that this process has embedded."""

    def __init__(self, engine: dist_specdec.Engine, streams: Streams, seed: int) -> None:
        self._engine = engine
        self._streams = streams
        self._chance = random.Random(seed)
        self._stopped: list[psutil.Process] = []
        self.counts: Counter[str] = Counter()

    def strike(self, fault: str, victim: str) -> None:
        """Wait for a victim to exist, and then kill, pause or freeze it."""
        processes = self._wait(lambda: self._find(victim))
        self.counts[f"{fault} {victim}"] += 1
        self.counts["in recovery"] += not self._is_whole()
        _signal("kill" if fault == "kill" else "suspend", processes)
        self._stopped += processes
        if fault == "pause":
            seconds = self._chance.uniform(0.1, STEP_TIMEOUT_S + 3)
            threading.Timer(seconds, _signal, ("resume", processes)).start()

    def strike_at_random(self) -> None:
        if self._chance.random() < IN_RECOVERY:
            time.sleep(self._chance.uniform(0, 3))
        else:
            self.await_health()
            time.sleep(self._chance.uniform(0, 0.3))
        self.strike(self._chance.choice(FAULTS), self._chance.choice(VICTIMS))

    def await_health(self) -> None:
        """Wait until every fault is mended, and every reader has had tokens since."""
        self._wait(self._is_whole)
        before = list(self._streams.tokens)
        self._wait(lambda: all(map(int.__gt__, self._streams.tokens, before)))

    def _is_whole(self) -> bool:
        self._stopped = [each for each in self._stopped if _state(each) == psutil.STATUS_STOPPED]
        status = self._engine.status()
        pids = [*status.driver_pids, *(rank.pid for rank in status.ranks)]
        is_ready = all(each.state == "ready" for each in status.replicas)
        return is_ready and not self._stopped and len(_alive(pids)) == len(pids)

    def _find(self, victim: str) -> list[psutil.Process]:
        if victim == "rank":  # by its title, so that one which is still loading is found too
            family = psutil.Process().children(recursive=True)
            ranks = [each for each in family if _title(each).startswith("ray::RankActor")]
            return self._chance.sample(ranks, min(1, len(ranks)))
        replica = self._chance.choice(self._engine.status().replicas)
        driver = _alive(replica.driver_pids)
        if victim == "replica" and driver:
            return driver + _alive(rank.pid for rank in replica.ranks)
        return driver

    def _wait(self, probe: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_S
        while not (found := probe()):
            self._streams.check()
            self._favour_newcomers()
            assert time.monotonic() < deadline, f"stuck: {self._engine.status()}"
            time.sleep(0.2)
        return found

    def _favour_newcomers(self) -> None:
        """Lower the priority of ranks that serve, or on a small host they would starve new ones."""
        ready = [each for each in self._engine.status().replicas if each.state == "ready"]
        for process in _alive(rank.pid for each in ready for rank in each.ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.nice(15)


def _state(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status()
    return psutil.STATUS_DEAD


def _title(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def _alive(pids: Iterable[int]) -> list[psutil.Process]:
    """Those of this process's living descendants that have these ids."""
    wanted = set(pids)
    family = [each for each in psutil.Process().children(recursive=True) if each.pid in wanted]
    return [each for each in family if _title(each)]


def _signal(action: str, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def footprint() -> str:
    """Resident MiB of the client, the engine and Ray, and the client's descriptors and threads."""
    me = psutil.Process()
    sizes: Counter[str] = Counter()
    family = me.children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            kind = "engine" if "Actor" in _title(process) else "Ray"
            sizes[kind] += process.memory_info().rss >> 20
    return (
        f"client {me.memory_info().rss >> 20} MiB, {me.num_fds()} files, "
        f"{me.num_threads()} threads; "
        f"engine {sizes['engine']} MiB; Ray {sizes['Ray']} MiB; {len(family)} processes"
    )


def start_engine(target: Any, draft: Any, tp: int) -> dist_specdec.Engine:
    return dist_specdec.start(
        target,
        draft=draft,
        replicas=2,
        tp=tp,
        threads=1,
        device="cpu",
        dtype="bfloat16",
        kv_cache_memory="64MiB",
        step_timeout=STEP_TIMEOUT_S,
        max_restarts=10_000,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--target", required=True)
    parser.add_argument("--draft")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=200, help="the most that a stream generates")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    began = time.monotonic()
    with start_engine(args.target, args.draft, args.tp) as engine:
        with Streams(engine, args.tokens) as streams:
            saboteur = Saboteur(engine, streams, args.seed)
            for done in range(args.faults + 1):
                if done % 20 == 0 or done == args.faults:
                    saboteur.await_health()
                    seconds = time.monotonic() - began
                    print(f"{done} faults, {seconds:.0f} s: {footprint()}", flush=True)
                if done < args.faults:
                    saboteur.strike_at_random()
        resumed = sum(map(bool, streams.resumptions))
        print(f"Faults: {dict(sorted(saboteur.counts.items()))}")
        print(
            f"{len(streams.resumptions)} streams and {sum(streams.tokens)} tokens were unchanged. "
            f"{resumed} streams were resumed, and there were {engine.status().restarts} restarts."
        )


if __name__ == "__main__":
    main()

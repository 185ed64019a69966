"""Engines to break, a workload to break them under, and ways to watch their processes."""

import contextlib
import functools
import random
import time
from contextlib import ExitStack

import psutil

import dist_specdec
from dist_specdec.client.starting import await_ready, plan_for
from dist_specdec.config.options import load_options
from dist_specdec.runtime.selection import open_driver
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

OPTIONS = {
    "target": GEMMA,
    "draft": GEMMA_HEAD,
    "tp": 2,
    "chain": 3,
    "device": "cpu",
    "dtype": "bfloat16",
    "max_batch_tokens": 64,  # a prefill takes many steps, so a fault can land inside it
}
DEDICATED = {"draft_placement": "dedicated", "draft_tp": 1}
STEP_TIMEOUT = 4
SLACK = 10  # what a busy machine may add to a deadline
PROMPTLY = 10  # far below the default step_timeout
SCAN_PAUSE = 0.05  # between scans of the process table, which take the core from starting ranks

TOKENS = 300
SAMPLINGS = [
    {},
    {"temperature": 1.0},
    {"frequency_penalty": 0.5},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2},
]
PROMPTS = [
    (case["prompt_ids"] * 200)[: random.Random(index).randrange(200, 500)]
    for index, case in enumerate(expected_cases(GEMMA_HEAD)[:8])
]


@contextlib.contextmanager
def engine_with(wait=True, **options):
    """With `wait=False`, the handle comes while the ranks are still starting."""
    plan = plan_for(load_options(None, OPTIONS | options))
    with ExitStack() as stack:
        driver = open_driver(plan, stack)
        with dist_specdec.Engine(await_ready(driver, None) if wait else driver, stack) as engine:
            yield engine


class Workload:
    """Eight open streams, half of them sampled, and what has been read from each."""

    def __init__(self, engine):
        self.streams = [
            engine.stream(prompt, seed=i, max_tokens=TOKENS, ignore_eos=True, **SAMPLINGS[i % 4])
            for i, prompt in enumerate(PROMPTS)
        ]
        self._deltas = [[] for _ in self.streams]

    def read(self, index, tokens=1):
        deltas = self._deltas[index]
        while sum(len(delta.token_ids) for delta in deltas) < tokens:
            deltas.append(next(self.streams[index]))

    def finish(self):
        """Each stream's tokens and text, as its deltas gave them."""
        outputs = []
        for stream, deltas in zip(self.streams, self._deltas, strict=True):
            deltas.extend(stream)
            tokens = [token for delta in deltas for token in delta.token_ids]
            outputs.append((tokens, "".join(delta.text for delta in deltas)))
            assert outputs[-1] == (stream.result.token_ids, stream.result.text)
            assert len(tokens) == TOKENS
        return outputs


@functools.cache
def undisturbed():
    """The workload's output at TP 2, which no placement of the draft may change."""
    with engine_with(max_restarts=0) as engine:
        return Workload(engine).finish()


def endless(engine):
    """A stream that is decoding, and far from its end."""
    stream = engine.stream(PROMPTS[0], max_tokens=3500, ignore_eos=True, chain=1)
    next(stream)
    return stream


def eventually(probe, seconds=60, pause=0.01):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


@contextlib.contextmanager
def within(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def title(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def rank_processes(engine):
    return [psutil.Process(rank.pid) for rank in engine.status().ranks]


def inflict(fault, process):
    """Kill or suspend a process, and wait until that has taken hold."""
    getattr(process, fault)()
    eventually(lambda: not alive([process]) or is_stopped(process))


def is_stopped(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED


def actors(ancestor, name):
    """Ray names a worker after its actor and the method that it is running."""
    found = [p for p in alive(ancestor.children(recursive=True)) if f"ray::{name}" in title(p)]
    return sorted(found, key=lambda process: process.pid)


class Newcomers:
    """The actors that start from now on, in the Ray that this process has embedded."""

    def __init__(self):
        self._me = psutil.Process()
        self._known = {*actors(self._me, "RankActor"), *actors(self._me, "DriverActor")}

    def named(self, name):
        return [process for process in actors(self._me, name) if process not in self._known]

    def first(self, name):
        return eventually(lambda: self.named(name), pause=SCAN_PAUSE)[0]

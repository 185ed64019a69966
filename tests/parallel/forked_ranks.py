"""Ranks as forked processes that run the Triton kernels under the interpreter.

TRITON_INTERPRET is read when a kernel is decorated, and the interpreter has one state a process.
So a test file runs itself in a new process, whose forks are the ranks. Host memory that they share
stands for the GPUs'.
"""

import json
import mmap
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from importlib.util import find_spec

import torch

from dist_specdec.parallel.peer_memory import CHANNEL_FLOATS, PeerMemory
from tests.support import ROOT, skip_unless


def run_interpreted(module):
    """Run a module that calls `report`, and return each scenario's traceback or None."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    done = subprocess.run(
        [sys.executable, "-m", module],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def report(scenarios):
    from triton.runtime.interpreter import interpreter_builder as builder

    def atomic_after_a_nap(*arguments, real=builder.create_atomic_rmw):
        time.sleep(1e-3)  # a waiting rank leaves the core to those that it waits for
        return real(*arguments)

    builder.create_atomic_rmw = atomic_after_a_nap
    failures = {}
    for name in sys.argv[1:] or scenarios:
        try:
            failures[name] = scenarios[name]()
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


def host_peer_memory(size, channels):
    """Buffers that processes forked after this call share."""
    shared = [mmap.mmap(-1, 4 * channels * CHANNEL_FLOATS) for _ in range(size)]
    buffers = [torch.frombuffer(each, dtype=torch.float32) for each in shared]
    return PeerMemory(torch.tensor([buffer.data_ptr() for buffer in buffers]), buffers, channels)


def on_forks(size, work):
    """Every `work(rank)`, each from its own process. The first error ends them all."""
    context = multiprocessing.get_context("fork")
    answers = context.Queue()

    def run(rank):
        try:
            answers.put((rank, work(rank), None))
        except Exception:
            answers.put((rank, None, traceback.format_exc()))

    forks = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    results = [None] * size
    try:
        for fork in forks:
            fork.start()
        for _ in forks:
            rank, result, error = answers.get(timeout=300)
            assert error is None, f"rank {rank}: {error}"
            results[rank] = result
    finally:
        for fork in forks:
            fork.kill()
            fork.join()
    return results

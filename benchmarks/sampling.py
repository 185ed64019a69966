"""What the native sampler's settings cost beside one another, timed in turns on one rank.

python benchmarks/sampling.py
"""

import random
import time
from statistics import median

import torch

from dist_specdec.kernels.interface import Program
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import load_library
from dist_specdec.kernels.sampling import Columns
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels.trees import Node, make_tree

TURNS = 60  # each has fresh noise, since top-p's cost depends on the draws
VOCAB, BATCH = 262144, 16
SMALL_VOCAB = 49152
SPREADS = {"peaked": 4.0, "flat": 1.0}  # the logits' standard deviation
SETTINGS: dict[str, Node] = {
    "temperature alone": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-p 0.95": {"top_p": 0.95},
    "top-k 64, top-p 0.95": {"top_k": 64, "top_p": 0.95},
    "frequency penalty": {"frequency_penalty": 0.5},
    "greedy": {"temperature": 0},
}


def recorded(kernels: NativeKernels, logits: torch.Tensor, nodes: list[Node]) -> Program:
    """One call of the sampler, as a round replays it."""
    vocab = logits.shape[1]
    columns = Columns(torch.arange(vocab), (vocab,), Group())
    tree = make_tree(nodes)
    tallies = torch.zeros(1, vocab, dtype=torch.int32)
    record = kernels.recorder(columns.group)
    assert record
    # A recording holds addresses alone, so its inputs are among its results, to keep them alive.
    inputs = logits, columns.ids, tree.tokens, tree.parents, tree.settings, tallies
    return record(lambda: (kernels.sampling.sample(logits, columns, tree, None, tallies), *inputs))


def seconds(program: Program) -> float:
    """The least of a few runs, which leaves out cold caches and other processes."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        program()
        times.append(time.perf_counter() - began)
    return min(times)


def compare_settings(kernels: NativeKernels, spread: str) -> None:
    logits = SPREADS[spread] * torch.randn(BATCH, VOCAB)
    totals = dict.fromkeys(SETTINGS, 0.0)
    for _ in range(TURNS):
        nodes = [{"temperature": 1, "stream": random.getrandbits(64)} for _ in logits]
        for name, settings in SETTINGS.items():
            totals[name] += seconds(recorded(kernels, logits, [node | settings for node in nodes]))
    print(f"{BATCH} rows of {VOCAB:,}, {spread} logits")
    for name, total in totals.items():
        ratio = total / totals["temperature alone"]
        print(f"  {name:22} {1e3 * total / TURNS:6.2f} ms  {ratio:5.2f}x")


def compare_greedy(kernels: NativeKernels, rows: int) -> None:
    logits = torch.randn(rows, SMALL_VOCAB)
    programs = recorded(kernels, logits, [{}] * rows), lambda: (logits.amax(1),)
    turns = [[seconds(program) for program in programs] for _ in range(TURNS)]
    ours, bare = map(median, zip(*turns, strict=True))
    print(f"greedy, {rows} x {SMALL_VOCAB:,}: {1e6 * ours:.1f} us, {ours / bare:.2f}x torch's amax")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    kernels = NativeKernels(torch.bfloat16, load_library())
    print(f"threads: {torch.get_num_threads()}")
    for spread in SPREADS:
        compare_settings(kernels, spread)
    for rows in 1, 4:
        compare_greedy(kernels, rows)


if __name__ == "__main__":
    main()

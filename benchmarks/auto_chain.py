"""`chain: auto` beside plain decoding and fixed chains, taking turns step by step.

    python benchmarks/auto_chain.py PROMPTS --draft DRAFT [--chains 0,2,auto] [--concurrency N]

A shared machine's speed drifts by more than these differ, even from one prompt to the next. So each
chain gets a scheduler, a drafter and KV of its own over one copy of the target, and whichever has
emitted the fewest tokens steps next. Times include the scheduler and prefill, except for those of
"decoding", which leave out the steps in which the target reads a prompt.
"""

import argparse
import time
from dataclasses import replace
from operator import truediv
from pathlib import Path
from statistics import median

import torch

from dist_specdec.client.prompts_file import Entry, read_prompts
from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.rank.loading import Rank
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.stream import TextStream, special_ids
from dist_specdec.tools.bench.sweep import spread


class Arm:
    def __init__(self, plan: Plan, index: int) -> None:
        self._plan, self._encoder = plan, PromptEncoder(plan)
        self.scheduler = Scheduler(plan)
        self.scheduler.stop_within_rounds(True)
        self._index = index
        self.generations: list[Generation] = []
        self.seconds: list[float] = []  # for each set of prompts
        self.decoding: list[float] = []  # of those, in steps without a prefill

    def begin(self, entries: list[Entry]) -> None:
        tokenizer = self._encoder.tokenizer
        self.generations = [
            Generation(
                entry.request,
                self._encoder.encode(entry.request),
                self._plan,
                TextStream(tokenizer, special_ids(tokenizer), (), ()),
                lambda delta: None,
            )
            for entry in entries
        ]
        self.scheduler.waiting.extend(self.generations)
        self.seconds.append(0.0)
        self.decoding.append(0.0)

    def step(self, rank: Rank) -> None:
        rank.use_variant(self._index)
        began = time.perf_counter()
        step = self.scheduler.schedule()
        result = rank.step(step)
        self.scheduler.complete(step, result, time.perf_counter() - began)
        seconds = time.perf_counter() - began
        self.seconds[-1] += seconds
        if all(work.end - work.start == 1 for work in step.work):
            self.decoding[-1] += seconds

    def progress(self) -> int:
        return sum(len(each.tokens) for each in self.generations)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare chains, taking turns step by step.")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--chains", default="0,auto", help="speeds are relative to the first")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--sets", type=int, default=26, help="of `concurrency` prompts each")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    chains, size = args.chains.split(","), args.concurrency
    options = {"target": args.target, "draft": args.draft, "runtime": "local", "device": "cpu"}
    options |= {"prefix_cache": False, "max_batch": size}
    plans = [plan_for(load_options(None, options | {"chain": chain})) for chain in chains]
    loaded = replace(plans[0], alternatives=tuple(plans[1:]))
    rank = Rank(loaded, 0, torch.device("cpu"), None, lambda share: None)
    arms = [Arm(plan, index) for index, plan in enumerate(plans)]
    entries = spread(read_prompts(args.prompts, {"max_tokens": args.max_tokens}), args.sets * size)
    sets = [entries[first : first + size] for first in range(0, len(entries), size)]
    for number, members in enumerate([entries[:1], *sets]):  # the first warms up
        for arm in arms:
            arm.begin(members)
        turn = number % len(arms)
        while busy := [arm for arm in arms[turn:] + arms[:turn] if arm.scheduler.busy]:
            min(busy, key=Arm.progress).step(rank)
        outputs = [[each.tokens for each in arm.generations] for arm in arms]
        assert all(output == outputs[0] for output in outputs), "the outputs differ"

    print("   chain  seconds  speed: decoding overall  median  least   most  least decoding")
    first = arms[0].seconds[1:]
    for chain, arm in zip(chains, arms, strict=True):
        own = arm.seconds[1:]
        ratios = [theirs / ours for theirs, ours in zip(first, own, strict=True)]
        decoding = sum(arms[0].decoding[1:]) / sum(arm.decoding[1:])
        worst = min(map(truediv, arms[0].decoding[1:], arm.decoding[1:]))
        figures = decoding, sum(first) / sum(own), median(ratios), min(ratios), max(ratios), worst
        print(f"{chain:>8}  {sum(own):7.1f}" + " " * 9 + "".join(f"{x:8.3f}" for x in figures))


if __name__ == "__main__":
    main()

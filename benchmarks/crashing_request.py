"""How much a request that crashes a rank delays four others, restarts aside.

    python benchmarks/crashing_request.py

SmolLM2-135M runs in this process. Its rank is reported lost whenever the fifth request reaches its
20th token, and restarts at no cost but for its empty cache. A second run has as many restarts, at
the same points of the bystanders' output, but suspects and tries nobody. The difference is the cost
of the trials. Times are this process's CPU seconds on one thread, until the last bystander ends.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

from dist_specdec import Delta
from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request, make_params
from dist_specdec.driver.blame import Inquiry
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.driver.loop import Driver
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import RankInfo
from dist_specdec.runtime.local import LocalRanks

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["rivers", "bread", "chess", "owls", "comets"]
TOKENS = 40
FATAL = len(TOPICS) - 1  # the request's place, which is also its seed
FATAL_TOKEN = 20


@dataclass
class Run:
    """The losses to inflict, and what came of them. With `replayed`, no request is their cause."""

    raises: bool = False
    replayed: list[int] | None = None
    losses: list[int] = field(default_factory=list)  # the tokens that bystanders had at each
    tokens: list[list[int]] = field(default_factory=lambda: [[] for _ in TOPICS[:FATAL]])
    seconds: float = 0.0


class BreakingRank(LocalRanks):
    """A rank that is lost when a `Run` says so, and that keeps its weights."""

    replaceable = True

    def __init__(self, plan: Plan, run: Run) -> None:
        super().__init__(plan)
        self.may_step = threading.Event()
        self._run = run
        self._fatal_rows: dict[int, int | None] = {}  # by slot

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        return [self._rank.info] if self._rank else super().start(progress)

    def drop(self, lost: RankLost) -> None:
        pass

    def step(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        self.may_step.wait()
        meanwhile()
        for new in step.admissions:
            is_fatal = new.sampling.seed == FATAL
            self._fatal_rows[new.slot] = new.prompt_len + FATAL_TOKEN if is_fatal else None
        run = self._run
        emitted = sum(map(len, run.tokens))
        if run.replayed is None:
            is_lost = any(work.end == self._fatal_rows[work.slot] for work in step.work)
        else:
            is_lost = any(emitted >= due for due in run.replayed[len(run.losses) :])
        if is_lost:
            run.losses.append(emitted)
            raise RankLost("rank 0 was lost", [0], run.raises)
        return super().step(step, meanwhile)


def measure(plan: Plan, run: Run) -> Run:
    rank = BreakingRank(plan, run)
    finished = threading.Semaphore(0)

    def deliver(index: int, delta: Delta) -> None:
        if index != FATAL:
            run.tokens[index] += delta.token_ids
            run.seconds = time.process_time() - began
        if delta.result:
            finished.release()

    with closing(Driver(plan, rank)) as driver:
        driver.wait_until_ready(600)
        for index, topic in enumerate(TOPICS):
            length = FATAL_TOKEN if index == FATAL and run.replayed is not None else TOKENS
            params = make_params({"seed": index, "max_tokens": length, "ignore_eos": True})
            driver.submit(Request(f"Tell me about {topic}.", params, True), partial(deliver, index))
        began = time.process_time()
        rank.may_step.set()
        for _ in TOPICS:
            finished.acquire()
    return run


def main() -> None:
    logging.disable(logging.WARNING)
    options = {"target": TARGET, "runtime": "local", "dtype": "bfloat16", "threads": 1}
    plan = plan_for(load_options(None, options))
    undisturbed = measure(plan, Run(replayed=[]))
    print(f"undisturbed: {undisturbed.seconds:.2f} s")
    for name, raises in ("raises", True), ("dies", False):
        tried = measure(plan, Run(raises))
        with mock.patch.object(Inquiry, "judge", return_value=()):
            restarted = measure(plan, Run(replayed=tried.losses))
        print(
            f"{name}: {tried.seconds:.2f} s, and {restarted.seconds:.2f} s with its "
            f"{len(tried.losses)} restarts alone; "
            f"tokens {'unchanged' if tried.tokens == undisturbed.tokens else 'CHANGED'}"
        )


if __name__ == "__main__":
    main()

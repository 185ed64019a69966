"""A rank stepped by a scheduler in the calling thread, with no runtime and no tokenizer."""

import random
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import make_request
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.planning.memory import as_settled
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.loading import Rank
from dist_specdec.results import Delta, Result
from dist_specdec.text.stream import TextStream


class InlineEngine:
    """A minimal engine for the GPU checks: one rank and its scheduler, run on random prompts.

    With fixed chains and seeds, the ranks of a group schedule alike and need no driver.
    """

    def __init__(
        self, plan: Plan, device: torch.device, rank: int = 0, store: dist.Store | None = None
    ) -> None:
        self.rank = Rank(plan, rank, device, store, lambda share: None)
        self.plan = as_settled(plan, self.rank.info.kv_cache_memory)
        self._scheduler = Scheduler(self.plan)
        self._finished: dict[int, Result] = {}

    def submit(self, lengths: list[int], **params: Any) -> None:
        """Queue a random prompt of each length, the same every time."""
        self._finished.clear()
        for index, length in enumerate(lengths):
            ids = random.Random(index).choices(range(self.plan.target.shape.vocab), k=length)
            request = make_request(ids, {"seed": index, "ignore_eos": True, **params})

            def keep(delta: Delta, index: int = index) -> None:
                assert delta.result
                self._finished[index] = delta.result

            text = TextStream(Tokenizer(models.BPE()), frozenset(), [])
            self._scheduler.waiting.append(Generation(request, ids, self.plan, text, keep))

    def steps(self) -> Iterator[tuple[Step, StepResult, float]]:
        """Run what was submitted. Yields each step, its result and its seconds with scheduling."""
        while self._scheduler.busy:
            began = time.perf_counter()
            step = self._scheduler.schedule()
            result = self.rank.step(step)
            self._scheduler.complete(step, result, time.perf_counter() - began)
            yield step, result, time.perf_counter() - began

    def decode(self, lengths: list[int], **params: Any) -> list[Result]:
        """Run a random prompt of each length to its end, and return the results in order."""
        self.submit(lengths, **params)
        for _ in self.steps():
            pass
        return [self._finished[index] for index in range(len(lengths))]

"""A rank stepped by a scheduler in the calling thread, with no runtime and no tokenizer."""

import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request, make_request
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.planning.memory import as_settled
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.loading import Rank
from dist_specdec.results import Delta, Result
from dist_specdec.text.stream import TextStream


def random_request(vocab: int, index: int, length: int, **params: Any) -> Request:
    """A request with a random prompt of this length. `index` seeds the prompt and the sampling."""
    ids = random.Random(index).choices(range(vocab), k=length)
    return make_request(ids, {"seed": index, "ignore_eos": True, **params})


class InlineEngine:
    """A minimal engine for the GPU checks: one rank, and a scheduler whose steps can be watched.

    With fixed chains and seeds, the ranks of a group schedule alike and need no driver.
    """

    def __init__(
        self, plan: Plan, device: torch.device, rank: int = 0, store: dist.Store | None = None
    ) -> None:
        self.rank = Rank(plan, rank, device, store, lambda share: None)
        self._variants = as_settled(plan, self.rank.info.kv_cache_memory).variants
        self._finished: dict[int, Result] = {}
        self.use_variant(0)

    def use_variant(self, index: int) -> None:
        """Run later requests under this one of `Plan.variants`, and drop any that are open."""
        self.plan = self._variants[index]
        self._scheduler = Scheduler(self.plan)
        self.rank.use_variant(index)

    def run(self, requests: Sequence[Request]) -> list[Result]:
        """Run requests, whose prompts are token ids, to their ends. Their results are in order."""
        self._queue(requests)
        for _ in self.steps():
            pass
        return [self._finished[index] for index in range(len(requests))]

    def decode(self, lengths: Sequence[int], **params: Any) -> list[Result]:
        """`run` a random prompt of each length, the same every time."""
        return self.run(self._random_requests(lengths, params))

    def submit(self, lengths: Sequence[int], **params: Any) -> None:
        """Queue what `decode` would run, for `steps`."""
        self._queue(self._random_requests(lengths, params))

    def steps(self) -> Iterator[tuple[Step, StepResult, float]]:
        """Run what was submitted. Yields each step, its result and its seconds with scheduling."""
        while self._scheduler.busy:
            began = time.perf_counter()
            step = self._scheduler.schedule()
            result = self.rank.step(step)
            self._scheduler.complete(step, result, time.perf_counter() - began)
            yield step, result, time.perf_counter() - began

    def _random_requests(self, lengths: Sequence[int], params: dict[str, Any]) -> list[Request]:
        vocab = self.plan.target.shape.vocab
        return [random_request(vocab, index, n, **params) for index, n in enumerate(lengths)]

    def _queue(self, requests: Sequence[Request]) -> None:
        self._finished.clear()
        for index, request in enumerate(requests):

            def keep(delta: Delta, index: int = index) -> None:
                assert delta.result
                self._finished[index] = delta.result

            ids = cast(list[int], request.prompt)
            text = TextStream(Tokenizer(models.BPE()), frozenset(), [])
            self._scheduler.waiting.append(Generation(request, ids, self.plan, text, keep))

"""Remembering the requests that crashed a rank, since their clients will send them again."""

import hashlib
import time
from collections.abc import Iterable
from typing import NamedTuple

from dist_specdec.config.plan import Edition
from dist_specdec.driver import restarts
from dist_specdec.driver.generation import Generation

_SEEDS_FOR_ALL = 2  # a request that crashes with so many seeds is taken to crash with any


class Crasher(NamedTuple):
    """A request as it is recognised in any process. None of its text is kept."""

    digest: str  # of the weights' edition, its prompt and its parameters, but for the seed
    seed: int | None  # None if it is greedy. A retry that names none draws another
    seen_at: float  # by the wall clock, which hosts share well enough to count minutes

    @classmethod
    def of(cls, generation: Generation, edition: Edition) -> "Crasher":
        facts = edition, generation.prompt, _settings(generation)
        seed = generation.sampling.seed if generation.sampling.temperature else None
        return cls(hashlib.sha256(repr(facts).encode()).hexdigest(), seed, time.time())

    def is_among(self, known: Iterable["Crasher"]) -> bool:
        seeds = {each.seed for each in known if each.digest == self.digest}
        return self.seed in seeds or len(seeds) >= _SEEDS_FOR_ALL


def recent(convicted: Iterable[Crasher]) -> list[Crasher]:
    """Those whose conviction stands.

    It does so for as long as a restart takes to earn back, since a lack of memory may pass.
    """
    return [each for each in convicted if time.time() - each.seen_at < restarts.EARN_BACK_S]


def is_same_request(one: Generation, other: Generation) -> bool:
    """Whether two requests differ in nothing but their seeds."""
    return one.prompt == other.prompt and _settings(one) == _settings(other)


def _settings(generation: Generation) -> object:
    request = generation.request
    return request.params.model_dump(exclude={"seed"}), request.guess, request.calls

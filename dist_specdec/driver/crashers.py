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

    @classmethod
    def of(cls, generation: Generation, edition: Edition) -> "Crasher":
        request = generation.request
        params = request.params.model_dump(exclude={"seed"})
        facts = edition, generation.prompt, params, request.guess, request.calls
        seed = generation.sampling.seed if generation.sampling.temperature else None
        return cls(hashlib.sha256(repr(facts).encode()).hexdigest(), seed)

    def is_among(self, known: Iterable["Crasher"]) -> bool:
        seeds = {each.seed for each in known if each.digest == self.digest}
        return self.seed in seeds or len(seeds) >= _SEEDS_FOR_ALL


class RecentCrashers:
    """The requests that a driver refuses at once. Its thread adds to them, and any thread may ask.

    Each is kept for as long as a restart takes to earn back, since a lack of memory may pass.
    """

    def __init__(self) -> None:
        self._until: dict[Crasher, float] = {}

    def add(self, crasher: Crasher) -> None:
        self._until = self._current() | {crasher: time.monotonic() + restarts.EARN_BACK_S}

    def has(self, generation: Generation, edition: Edition) -> bool:
        known = self._current()
        return bool(known) and Crasher.of(generation, edition).is_among(known)

    def _current(self) -> dict[Crasher, float]:
        now = time.monotonic()
        return {crasher: until for crasher, until in self._until.items() if until > now}

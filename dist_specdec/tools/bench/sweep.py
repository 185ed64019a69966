"""Running every arm on every prompt, interleaved so that the machine's drift falls on all alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, zip_longest

from dist_specdec.client.batch import as_finished
from dist_specdec.client.prompts_file import Entry
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import EngineError, RequestError
from dist_specdec.results import Result

_WARM_UP_TOKENS = 16  # untimed, for each arm, so that no trial pays for first use


@dataclass(frozen=True)
class Arm:
    """One configuration that the benchmark compares: a drafter and a draft length."""

    draft: str | None
    chain: int | str
    variant: int = 0  # the loaded plan that has this drafter: see `DriverApi.use_variant`


PLAIN = Arm(None, 0)


@dataclass(frozen=True)
class Trial:
    """One arm on one set of prompts, submitted together."""

    arm: Arm
    entries: list[Entry]
    results: list[Result]
    seconds: float
    identical: list[bool]  # to plain decoding of the same set
    first: int  # the place of the set's first prompt among all, which its repeats share

    @property
    def tokens_per_s(self) -> float | None:
        """A lone request's decoding rate, if it had a round; a set's rate with prefill included."""
        if len(self.results) > 1:
            return sum(len(result.token_ids) for result in self.results) / self.seconds
        stats = self.results[0].stats
        return stats.decode_tokens_per_s if stats.rounds else None


def spread(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Choose `count` prompts, taking from each category in turn."""
    categories = defaultdict(list)
    for entry in entries:
        categories[entry.category].append(entry)
    in_turn = chain.from_iterable(zip_longest(*categories.values()))
    return list(islice(filter(None, in_turn), count))


def sweep(
    driver: DriverApi,
    entries: Sequence[Entry],
    arms: Sequence[Arm],
    concurrencies: Sequence[int],
    repeats: int,
    progress: Callable[[float], None],
) -> Iterator[Trial]:
    """Yield a trial for every arm on every set of prompts, rotating which arm goes first.

    `arms` includes `PLAIN`. A set that the prompts cannot fill starts over with the first.
    """
    sets = [
        (first, list(islice(cycle(entries), first, first + size)))
        for size in concurrencies
        for _ in range(repeats)
        for first in range(0, len(entries), size)
    ]
    for arm in arms:
        _run(driver, arm, entries[:1], {"max_tokens": _WARM_UP_TOKENS, "min_tokens": 0})
    for number, (first, members) in enumerate(sets):
        turn = number % len(arms)
        runs = {arm: _run(driver, arm, members, {}) for arm in [*arms[turn:], *arms[:turn]]}
        for arm in arms:
            results, seconds = runs[arm]
            pairs = zip(results, runs[PLAIN][0], strict=True)
            identical = [result.token_ids == plain.token_ids for result, plain in pairs]
            yield Trial(arm, members, results, seconds, identical, first)
        progress((number + 1) / len(sets))


def _run(
    driver: DriverApi, arm: Arm, entries: Sequence[Entry], changes: dict[str, int]
) -> tuple[list[Result], float]:
    """Submit prompts together under one arm, and return their results and the seconds taken."""
    jobs = []
    for index, entry in enumerate(entries):
        seed = entry.request.params.seed
        overrides = {**changes, "chain": arm.chain, "seed": entry.line if seed is None else seed}
        params = entry.request.params.model_copy(update=overrides)
        jobs.append((index, replace(entry.request, params=params)))
    driver.use_variant(arm.variant)
    began = time.perf_counter()
    results = sorted(as_finished(driver, jobs, len(jobs)), key=lambda result: result.index)
    seconds = time.perf_counter() - began
    for entry, result in zip(entries, results, strict=True):
        if result.error:
            kind = EngineError if driver.status().error else RequestError
            raise kind(f"line {entry.line}: {result.error}")
    return results, seconds

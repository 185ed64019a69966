"""What `check` runs: real rounds with the drafter, then their text through each wiring.

The wirings run under teacher forcing: all are fed the target's text and scored on it, so their
scores can be compared token by token.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from dist_specdec.client.batch import as_finished
from dist_specdec.config.request import Params, Request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import EngineError, RequestError
from dist_specdec.results import Result

PROMPTS = (
    "Explain why the sky is blue by day and red at sunset.",
    "Write a short story about a lighthouse keeper who finds a locked box.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "A train covers 180 km in two and a half hours. Work out its average speed, step by step.",
    "Write an email to a colleague that asks to move Thursday's meeting to next week.",
    "What are the main differences between a virus and a bacterium?",
    "Give me a simple recipe for vegetable soup.",
    "Describe how the printing press changed life in Europe.",
    "Plan a weekend in a big city for a family with two small children.",
    "How does a hash table work, and when would you choose a tree instead?",
    "List five ways to save money on groceries, with a reason for each.",
    "Explain inflation to someone who has never studied economics.",
    "What should I do to prepare for a job interview? Answer in detail.",
    "Write a review of a pair of headphones that sound good but break easily.",
    "Describe the water cycle from the ocean to the clouds and back.",
    "What are the arguments for and against working from home?",
)
_SHORTEST_HISTORY = 256  # tokens put before a prompt; each longer context doubles them
_ASKED_AGAIN = 3  # prompts, at each longer context


@dataclass(frozen=True)
class Probes:
    """The traced results of `probe`, for `diagnose`."""

    short: list[Result]  # the prompts as they are
    long: list[Result]  # some of them again, after a history
    forced: list[list[Result]]  # by plan: `short`'s text, under teacher forcing


def probe(
    driver: DriverApi,
    requests: Sequence[Request],
    plans: int,
    chain: int,
    max_context: int,
    progress: Callable[[float], None],
) -> Probes:
    """Run the prompts as they are, then teacher-forced under each plan, then at longer contexts.

    Plan 0 has the drafter as configured, and the others its rewirings.
    """
    traced = []
    for index, request in enumerate(requests):
        seed = index if request.params.seed is None else request.params.seed
        params = request.params.model_copy(update={"chain": chain, "trace": True, "seed": seed})
        traced.append(replace(request, params=params))
    compared = range(plans if plans > 1 else 0)
    progress(0)
    short = _run(driver, traced)
    forced = []
    for plan in compared:
        progress((1 + plan) / (2 + len(compared)))
        driver.use_variant(plan)
        forced.append(_run(driver, [_teacher_forced(result, chain) for result in short]))
    driver.use_variant(0)
    progress((1 + len(compared)) / (2 + len(compared)))
    long = []
    for batch in _after_histories(traced, short, min(max_context, driver.status().max_seq_len)):
        long += _run(driver, batch[:1]) + _run(driver, batch[1:])  # the first caches the history
    progress(1)
    return Probes(short, long, forced)


def _teacher_forced(result: Result, chain: int) -> Request:
    """A request that must emit `result`'s tokens again, while the drafter is scored on them."""
    params = Params.model_construct(
        max_tokens=len(result.token_ids), ignore_eos=True, chain=chain, trace=True
    )
    return Request(result.prompt_token_ids, params, forced_tokens=tuple(result.token_ids))


def _after_histories(
    requests: Sequence[Request], results: Sequence[Result], limit: int
) -> Iterator[list[Request]]:
    """The first few prompts, behind the others' exchanges repeated to 256, 512, ... tokens."""
    others = results[_ASKED_AGAIN:] or results
    text = [token for result in others for token in result.prompt_token_ids + result.token_ids]
    length = _SHORTEST_HISTORY
    while length < limit:
        history = list(islice(cycle(text), length))
        yield [
            replace(request, prompt=history + result.prompt_token_ids)
            for request, result in zip(requests[:_ASKED_AGAIN], results, strict=False)
            if length + len(result.prompt_token_ids) < limit
        ]
        length *= 2


def _run(driver: DriverApi, requests: Sequence[Request]) -> list[Result]:
    """The requests' results, in order. An error in any of them is raised."""
    results = sorted(as_finished(driver, enumerate(requests)), key=lambda result: result.index)
    for result in results:
        if result.error:
            raise (EngineError if driver.status().error else RequestError)(result.error)
    return results

"""Checks of the whole engine on a device: against the reference, and against itself."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from dist_specdec.results import Logprob
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import Gemma

Check = tuple[str, Callable[[], None]]  # a name, and a function that raises if it fails
OPTIONS = {"max_batch": 4, "max_batch_tokens": 48, "max_seq_len": 512, "kv_cache_memory": "512MiB"}
SAMPLED = {"temperature": 0.9, "top_k": 64, "top_p": 0.95, "frequency_penalty": 0.5}
_LENGTHS = [5, 70, 31]  # of the prompts; one is longer than a prefill chunk
_BF16_ERROR = 0.05  # of a row's spread, as a root mean square


def outputs(engine: InlineEngine, **params: Any) -> list[list[Logprob] | None]:
    """The log-probabilities along a short answer to each prompt."""
    return [r.logprobs for r in engine.decode(_LENGTHS, max_tokens=12, logprobs=8, **params)]


def first_rows(engine: InlineEngine) -> torch.Tensor:
    """Every token's log-probability after each prompt: `[prompts, vocab]`, for a vocab to 1,024."""
    results = engine.decode(_LENGTHS, max_tokens=1, logprobs=1024)
    tops = [row.top for result in results for row in result.logprobs or ()]
    return torch.tensor([[top[token] for token in sorted(top)] for top in tops])


def assert_near(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Fail unless two results of `first_rows` differ by no more than bf16's rounding explains."""
    error = (found - expected).square().mean().sqrt() / expected.std(-1).mean()
    if not error < _BF16_ERROR:
        raise AssertionError(f"logits are off by {error:.1%} of their spread")


def assert_chains_change_nothing(engine: InlineEngine) -> None:
    """Fail unless speculation gives plain decoding's very logits, both greedy and sampled."""
    for params in ({}, SAMPLED):
        plain = outputs(engine, chain=0, **params)
        for chain in (1, 4):
            if outputs(engine, chain=chain, **params) != plain:
                raise AssertionError(f"chain {chain} changed the logits, with {params or 'greedy'}")


def cases(model: Gemma, device: torch.device) -> Iterator[Check]:
    """The named engine checks. They share one engine for each set of options."""

    @cache
    def engine(**options: Any) -> InlineEngine:
        return InlineEngine(model.plan(**OPTIONS, **options), device)

    def matches_the_reference() -> None:
        assert_near(first_rows(engine()), first_rows(engine(kernels="torch", graphs=False)))

    def graphs_change_nothing() -> None:
        replayed, eager = (
            runner.decode(_LENGTHS, max_tokens=12, chain=3, logprobs=8, trace=True)
            for runner in (engine(), engine(graphs=False))
        )
        if [(r.logprobs, r.trace) for r in replayed] != [(r.logprobs, r.trace) for r in eager]:
            raise AssertionError("replayed passes give other logits or drafts than eager ones")

    yield "engine: logits match the torch reference", matches_the_reference
    yield "engine: graphs change no bit", graphs_change_nothing
    yield "engine: speculation changes no bit", lambda: assert_chains_change_nothing(engine())
    if device.type == "cuda":
        yield "engine: one host synchronisation a round", partial(_waits_once, engine)


def _waits_once(engine: Callable[[], InlineEngine]) -> None:
    """Fail if the host waits for the GPU more than once a round."""
    engine().submit(_LENGTHS, max_tokens=8, chain=3, **SAMPLED)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rounds = sum(any(w.samples for w in step.work) for step, _, _ in engine().steps())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]
    if not 0 < len(waits) <= rounds:  # none would mean that they went unseen
        raise AssertionError(f"{len(waits)} waits in {rounds} rounds, at {sorted(set(waits))}")

"""Checks of a whole engine on one device: loaded from files, and run by the real driver."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any

import torch

from dist_specdec.client.batch import as_finished
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import EngineError
from dist_specdec.rank.loading import choose_device
from dist_specdec.results import RankInfo, Result
from dist_specdec.tools.gpu_check.checkpoint_files import write_checkpoints
from dist_specdec.tools.gpu_check.checks import Check
from dist_specdec.tools.gpu_check.exactness import OPTIONS, PROMPTS, SAMPLINGS, Baseline
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.isolation import Place
from dist_specdec.tools.gpu_check.models import Gemma
from dist_specdec.tools.gpu_check.reference import assert_drafts_are_near, assert_logits_are_near

_CHAIN = 3
_WAIT_WARNING = "called a synchronizing CUDA operation"  # torch's, in its sync debug mode


class DrivenEngine:
    """An engine of the local runtime that takes whole requests, which may hold a guess.

    It starts on first use, so that a check is blamed if it cannot. Closing `stack` stops it.
    """

    def __init__(self, plan: Callable[[], Plan], stack: ExitStack) -> None:
        self._plan = plan
        self._stack = stack

    @cached_property
    def driver(self) -> DriverApi:
        return launch(self._plan(), self._stack)

    def __call__(self, requests: Sequence[Request]) -> list[Result]:
        finished = as_finished(self.driver, enumerate(requests), len(requests))
        results = sorted(finished, key=lambda result: result.index)
        for result in results:
            if result.error:
                raise EngineError(result.error)
        return results


def assert_fast_kernels(info: RankInfo) -> None:
    """Fail if a rank runs on the torch kernels, which would only be compared with themselves."""
    if info.kernels == "torch":
        raise AssertionError(f"rank {info.rank} fell back to the torch kernels")


def cases(
    model: Gemma, place: Place, drafts_for_itself: bool = False, **options: Any
) -> Iterator[Check]:
    """The named checks of `model` with its drafter, or with a copy of itself as a draft model."""
    device = choose_device(place.kind)
    stack = ExitStack()

    @cache
    def checkpoints() -> dict[str, Any]:
        folders = write_checkpoints(model, place.scratch, device)
        if drafts_for_itself:
            return folders | {"draft": folders["target"], "draft_option": {"quantize": "none"}}
        return folders

    def plan(**changes: Any) -> Plan:
        here = {"runtime": "local", "device": place.kind}
        return plan_to_run(load_options(None, checkpoints() | OPTIONS | here | options | changes))

    engine = DrivenEngine(plan, stack)
    eager = DrivenEngine(partial(plan, graphs=False), stack)
    # This one makes the same weights up and opens no file, so loading is checked too.
    slow = DrivenEngine(partial(plan, kernels="torch", graphs=False, load_format="random"), stack)
    plain = Baseline(engine, model.vocab)

    yield "loads without falling back", lambda: assert_fast_kernels(engine.driver.status().ranks[0])
    # Rounding changes which experts are chosen. The check at the start compares those singly.
    if not model.experts:
        for name, check in ("logits", assert_logits_are_near), ("drafts", assert_drafts_are_near):
            yield f"{name} match the reference", partial(check, engine, slow, model.vocab)
    yield "batching changes no bit", partial(plain.assert_batching_changes_nothing, engine)
    yield "no accepted length changes a bit", partial(plain.assert_guesses_change_nothing, engine)
    yield "accepted chains change no bit", partial(plain.assert_chains_change_nothing, engine)
    yield "accepted trees change no bit", partial(plain.assert_trees_change_nothing, engine)
    yield "graphs change no bit", partial(plain.assert_graphs_change_nothing, engine, eager)
    if drafts_for_itself:
        yield "no draft is rejected", partial(plain.assert_greedy_drafts_are_all_accepted, engine)
    if device.type == "cuda":
        yield "the host waits once a round", lambda: assert_one_wait(InlineEngine(plan(), device))
    yield "closes", stack.close


def assert_one_wait(engine: InlineEngine) -> None:
    """Fail if the host waits for the GPU more than once in a step."""
    params = {"max_tokens": 8, "chain": _CHAIN, **SAMPLINGS["top-k, top-p and penalties"]}
    engine.decode(PROMPTS, **params)  # recording a graph waits too
    engine.submit(PROMPTS, **params)
    probe = torch.zeros(1, device=engine.rank.info.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def take_waits() -> list[str]:
            places = [f"{w.filename}:{w.lineno}" for w in caught if _WAIT_WARNING in str(w.message)]
            caught.clear()
            return places

        torch.cuda.set_sync_debug_mode("warn")
        try:
            probe.item()
            if not take_waits():
                raise AssertionError("torch does not report waits, so they cannot be counted")
            for _ in engine.steps():
                if len(waits := take_waits()) > 1:
                    raise AssertionError(f"{len(waits)} waits in one step, at {waits}")
        finally:
            torch.cuda.set_sync_debug_mode("default")

"""The parts of `gpu-check`, in the order in which they run."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dist_specdec.rank.loading import choose_device
from dist_specdec.tools.gpu_check import degrees, engines, handle, latent, ranks, timing
from dist_specdec.tools.gpu_check.checks import Check
from dist_specdec.tools.gpu_check.isolation import Part, Place
from dist_specdec.tools.gpu_check.kernels import cases as kernel_cases
from dist_specdec.tools.gpu_check.kernels import experts, sampling
from dist_specdec.tools.gpu_check.models import DRAFTERS, PERIOD, Gemma

DeviceCases = Callable[[torch.device], Iterable[Check]]

# The engines' target. It has the 31B's head sizes, and a window that short outputs slide past. Its
# head is untied because a random tied one, decoded greedily, repeats the last token for ever.
SMALL = Gemma(layers=PERIOD, hidden=1024, heads=8, window=40, vocab=1024, tied=False)
_EXPERTS = 16  # a layer, where the target has any
_TIMING_DEADLINE_S = 480  # its first check compiles and records three engines of 60 layers


def timing_parts(model: Gemma) -> list[Part]:
    """The timings of a model with each drafter, in bf16 and in INT4."""
    return [
        Part(
            f"timing in {form}",
            partial(_on_device, partial(timing.cases, replace(model, int4=int4))),
            deadline_s=_TIMING_DEADLINE_S,
        )
        for form, int4 in (("bf16", False), ("INT4", True))
    ]


def engine_parts(model: Gemma) -> list[Part]:
    """The checks of an engine on one device, with each drafter and through the public handle."""
    parts = [
        Part(f"engine with {name}", partial(engines.cases, replace(model, drafter=drafter)))
        for drafter, name in DRAFTERS.items()
    ]
    own = partial(engines.cases, replace(model, int4=True), drafts_for_itself=True)
    parts.append(Part("INT4 engine that drafts for itself", own))
    mixture = partial(engines.cases, replace(model, experts=_EXPERTS))
    parts.append(Part("engine with experts", mixture))
    parts.append(Part("public handle", partial(handle.cases, model)))
    return parts


def parallel_parts(model: Gemma, gpus: int) -> list[Part]:
    """The checks at TP 2 and at the largest degree, whose collectives take other paths."""

    def part(name: str, tp: int, draft_tp: int, experts: int = 0, **options: Any) -> Part:
        lacking = None if tp <= gpus else f"it needs {tp} GPUs"
        cases = partial(ranks.cases, replace(model, experts=experts), tp, draft_tp, **options)
        return Part(name, cases, ranks=tp, skipped=lacking)

    largest = max(3, min(gpus, model.heads))
    return [
        part("TP 2", 2, 2),
        part("TP 2 with the drafter on one rank", 2, 1),
        part("TP 2 with groups of experts", 2, 2, _EXPERTS, expert_parallel=2, spare_experts=2),
        part("TP 2 with groups that attend apart", 2, 2, attention_dp=2),
        part(f"TP {largest}", largest, largest),
    ]


def kernel_parts() -> list[Part]:
    """The checks of the Triton kernels at published models' shapes, singly and as layers."""
    checks: dict[str, DeviceCases] = {
        "kernels": partial(kernel_cases.cases, full=True),
        "sampling kernels": partial(sampling.cases, full=True),
        "kernels for experts": partial(experts.cases, full=True),
        "layers": partial(degrees.cases, Gemma(layers=PERIOD)),
        "latent attention": partial(latent.cases, full=True),
    }
    return [Part(name, partial(_on_device, cases)) for name, cases in checks.items()]


def all_parts(gpus: int, timed: bool) -> list[Part]:
    """Every part. The kernels come last, since they spend the most time compiling."""
    timings = timing_parts(Gemma()) if timed else []
    return [*timings, *engine_parts(SMALL), *parallel_parts(SMALL, gpus), *kernel_parts()]


def _on_device(cases: DeviceCases, place: Place) -> Iterable[Check]:
    return cases(choose_device(place.kind))

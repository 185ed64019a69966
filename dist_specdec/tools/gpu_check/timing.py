"""Round times at a model's true shape. Random drafts are rejected, but cost what real ones do."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import torch

from dist_specdec.planning.memory import kv_bytes, room_for_kv, weight_bytes
from dist_specdec.rank.fitting import free_memory
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma

_ROUNDS = 24  # about as many are timed in each case
_CASES = [(1, 0), (1, 3), (1, 8), (8, 0), (8, 3)]  # streams and chain


def largest_that_fits(model: Gemma, device: torch.device) -> Gemma | None:
    """The model, cut by whole periods of layers until it fits the device with KV to spare."""
    for layers in range(model.layers, 0, -PERIOD):
        plan = replace(model, layers=layers).plan(max_batch=8)
        weights = weight_bytes(plan, 0, draft=False) + weight_bytes(plan, 0, draft=True)
        if room_for_kv(plan, free_memory(device), weights) > 2 * kv_bytes(plan, 0):
            return replace(model, layers=layers)
    return None


def report(model: Gemma, device: torch.device, prompt: int, ceiling: float) -> Iterator[str]:
    """Time rounds after prompts of `prompt` tokens, and yield the lines of a table.

    `ceiling` is the measured GB/s. Bandwidth counts the target's weights, and not its KV.
    """
    engine = InlineEngine(model.plan(max_batch=8), device)
    yield "streams chain  round ms  draft ms verify ms      GB/s  of ceiling"
    for streams, chain in _CASES:
        engine.submit([prompt] * streams, max_tokens=_ROUNDS + streams + chain, chain=chain)
        steps = list(engine.steps())
        rounds = [
            (wall, result.draft_s, result.verify_s)
            for step, result, wall in steps
            if [work.rows for work in step.work] == [1 + chain] * streams
        ]
        if not rounds:
            yield f"{streams:7} {chain:5}  not timed: the KV pool does not hold that many streams"
            continue
        wall, draft, verify = map(median, zip(*rounds, strict=True))
        rate = engine.rank.info.weight_bytes / verify / 1e9
        times = "".join(f"{1000 * seconds:10.2f}" for seconds in (wall, draft, verify))
        yield f"{streams:7} {chain:5}{times}{rate:10.0f}{rate / ceiling:12.0%}"
    (result,) = engine.decode([prompt], max_tokens=1, chain=0)
    yield f"A prefill of {prompt} tokens takes {1000 * result.stats.ttft_s:.0f} ms."

"""Round and prefill times at a model's true shape, with each drafter on one copy of the target.

Random drafts are mostly rejected, but cost what real ones do.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from statistics import median
from typing import Any

import torch

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.driver.speculation.shapes import Shape
from dist_specdec.errors import ConfigError
from dist_specdec.rank.fitting import fit_gpus, free_memory
from dist_specdec.tools.bench.bandwidth import measure_ceiling
from dist_specdec.tools.gpu_check.checks import Check, Figures, Skipped
from dist_specdec.tools.gpu_check.engines import assert_fast_kernels
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import DRAFTERS, PERIOD, DrafterName, Gemma

# The tokens in each prompt, by the number of streams. Three drafters' KV pools share what the 31B
# leaves of an H100, so 16 streams must be short.
PROMPTS = {1: 1024, 16: 96}
LONG_PROMPT = 4096
_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1.0, "top_k": 64, "top_p": 0.95},  # as Gemma 4 is published
}
_TREE = 31  # drafts, no deeper than the drafter's chain
_UNTIMED = 3  # rounds of a case come first, since the first of a size records its graph
_TIMED = 16  # rounds, at least
_RAMP = 8  # rounds that the first stream may run before the last has been prefilled
_PREFILL_OUTPUT = 2  # tokens; with just one, the drafter would not read the prompt
# Bytes of KV that 16 streams need, or the long prompt, in a layer of the 31B and in a drafter.
_KV_PER_LAYER = 40 << 20
_KV_OF_DRAFTER = 128 << 20


def _plan(model: Gemma, **options: Any) -> Plan:
    """The plan that is timed: the model with each of its drafters."""
    options |= {"max_batch": max(PROMPTS), "max_seq_len": LONG_PROMPT + _PREFILL_OUTPUT + MAX_CHAIN}
    return model.plan_with_each(list(DRAFTERS), **options)


def _kv_needed(model: Gemma) -> int:
    """The KV memory of each drafter's engine. Any more that is free is left for their graphs."""
    return _KV_OF_DRAFTER + model.layers * _KV_PER_LAYER


def largest_that_fits(model: Gemma, free: int) -> Gemma | None:
    """The model, cut by whole periods of layers until it fits in `free` bytes with its KV."""
    for layers in range(model.layers, 0, -PERIOD):
        cut = replace(model, layers=layers)
        try:
            kv = fit_gpus(_plan(cut), [free]).options.kv_cache_memory
        except ConfigError:
            continue
        if kv and kv >= _kv_needed(cut):
            return cut
    return None


def cases(model: Gemma, device: torch.device) -> Iterator[Check]:
    """The named timings, of as many of the model's layers as the device holds."""
    if (fitting := largest_that_fits(model, free_memory(device))) is None:
        raise Skipped(f"this GPU cannot hold {PERIOD} of the model's layers with its drafters")
    timer = _Timer(fitting, device)
    yield f"loads {fitting.layers} of {model.layers} layers", timer.load
    for drafter in (None, *DRAFTERS):
        name = DRAFTERS[drafter] if drafter else "no drafter"
        for streams, sampling in product(PROMPTS, _SAMPLINGS):
            rounds = partial(timer.rounds, drafter, streams, _SAMPLINGS[sampling])
            yield f"{name}, batch {streams}, {sampling}", rounds
        if drafter:
            yield (
                f"{name}, batch 1, a tree of {_TREE}",
                partial(timer.rounds, drafter, 1, {"tree": _TREE}),
            )
        yield f"{name}, prefill", partial(timer.prefill, drafter)


class _Timer:
    """Times one engine. A drafter of None stands for plain decoding."""

    def __init__(self, model: Gemma, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._loaded: InlineEngine | None = None

    def load(self) -> Figures:
        """Load the engine, after timing a plain read of memory, for which it may leave no room."""
        ceiling = self._ceiling
        plan = _plan(self._model, kv_cache_memory=_kv_needed(self._model))
        self._loaded = InlineEngine(plan, self._device)
        info = self._loaded.rank.info
        assert_fast_kernels(info)
        return {
            "layers": self._model.layers,
            "weights_gb": round(info.weight_bytes / 1e9, 2),
            "plain_read_gb_per_s": round(ceiling, 1),
        }

    def rounds(self, drafter: DrafterName | None, streams: int, params: dict[str, Any]) -> Figures:
        """The median round in which all streams decode. Bandwidth counts the target's weights."""
        engine, chain = self._engine_and_chain(drafter)
        tokens = _RAMP + _UNTIMED + _TIMED + chain
        engine.submit([PROMPTS[streams]] * streams, max_tokens=tokens, chain=chain, **params)
        drafts = Shape.tree(params["tree"], chain).drafts if "tree" in params else chain
        rounds = [
            (wall, result.draft_s, result.verify_s)
            for step, result, wall in engine.steps()
            if [work.rows for work in step.work] == [1 + drafts] * streams
        ][_UNTIMED:]
        if not rounds:
            raise Skipped(f"{streams} streams did not decode together for long enough")
        wall, draft, verify = map(median, zip(*rounds, strict=True))
        rate = engine.rank.info.weight_bytes / verify / 1e9
        return {
            "chain": chain,
            "drafts": drafts,
            "prompt_tokens": PROMPTS[streams],
            "rounds": len(rounds),
            "round_ms": round(1000 * wall, 3),
            "draft_ms": round(1000 * draft, 3),
            "verify_ms": round(1000 * verify, 3),
            "gb_per_s": round(rate, 1),
            "of_plain_read": round(rate / self._ceiling, 3),
        }

    def prefill(self, drafter: DrafterName | None) -> Figures:
        """The time to the first token after a long prompt, which the drafter reads too."""
        engine, chain = self._engine_and_chain(drafter)
        for _ in range(2):  # the first run records the graphs
            (result,) = engine.decode([LONG_PROMPT], max_tokens=_PREFILL_OUTPUT, chain=chain)
        return {
            "prompt_tokens": LONG_PROMPT,
            "prefill_ms": round(1000 * result.stats.ttft_s, 1),
            "tokens_per_s": round(LONG_PROMPT / result.stats.ttft_s),
        }

    @cached_property
    def _ceiling(self) -> float:
        return measure_ceiling(str(self._device), torch.get_num_threads())

    def _engine_and_chain(self, drafter: DrafterName | None) -> tuple[InlineEngine, int]:
        """The engine, switched to this drafter, and the chain that the drafter suggests."""
        if (engine := self._loaded) is None:
            raise Skipped("the engine did not load")
        engine.use_variant(list(DRAFTERS).index(drafter) if drafter else 0)
        assert engine.plan.draft
        return engine, engine.plan.draft.suggested_chain if drafter else 0

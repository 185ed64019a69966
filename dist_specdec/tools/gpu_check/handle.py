"""Checks of an engine as a program uses it: through `start`, with the default options."""

import json
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from dist_specdec.client.engine import Engine
from dist_specdec.client.starting import start
from dist_specdec.rank.loading import choose_device
from dist_specdec.tools.gpu_check.checkpoint_files import write_checkpoints
from dist_specdec.tools.gpu_check.checks import Check
from dist_specdec.tools.gpu_check.engines import assert_fast_kernels
from dist_specdec.tools.gpu_check.exactness import SAMPLINGS
from dist_specdec.tools.gpu_check.isolation import Place
from dist_specdec.tools.gpu_check.models import Gemma

_PROMPT = "The same opening, long enough to fill a few pages of the prefix cache. Number {}:"
_PROMPTS = 20  # at once, so that rounds have more rows than in any other check
_PARAMS: dict[str, Any] = {"raw": True, "seed": 0, **SAMPLINGS["hot"]}
_SHORT = {"max_tokens": 12, "ignore_eos": True}
_SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}


def cases(model: Gemma, place: Place) -> Iterator[Check]:
    """The named checks. KV takes what is free, and the prefix cache and `chain: auto` are on."""

    @cache
    def engine() -> Engine:
        folders = write_checkpoints(model, place.scratch, choose_device(place.kind))
        return start(folders["target"], draft=folders["draft"], runtime="local", device=place.kind)

    yield "starts without falling back", lambda: assert_fast_kernels(engine().status().ranks[0])
    yield "a full batch on a cached prefix is plain decoding", lambda: _many(engine())
    yield "a stream is plain decoding, after one that was dropped", lambda: _streams(engine())
    yield "a JSON schema holds, with drafts and without", lambda: _schema(engine())
    yield "closes", lambda: engine().close()


def _many(engine: Engine) -> None:
    prompts = [_PROMPT.format(number) for number in range(_PROMPTS)]
    plain = [engine.generate(prompt, chain=0, **_SHORT, **_PARAMS) for prompt in prompts]
    for chain in (4, "auto"):
        results = engine.generate_many(prompts, chain=chain, **_SHORT, **_PARAMS)
        for result, expected in zip(results, plain, strict=True):
            if result.token_ids != expected.token_ids:
                raise AssertionError(result.error or f"chain {chain} changed the tokens")
    if not any(result.stats.cached_tokens for result in results):
        raise AssertionError("no prompt was found in the prefix cache")


def _streams(engine: Engine) -> None:
    with engine.stream(_PROMPT, chain=4, ignore_eos=True, **_PARAMS) as dropped:
        next(dropped)
    deltas = list(engine.stream(_PROMPT, chain=4, **_SHORT, **_PARAMS))
    plain = engine.generate(_PROMPT, chain=0, **_SHORT, **_PARAMS)
    if [token for delta in deltas for token in delta.token_ids] != plain.token_ids:
        raise AssertionError("the streamed tokens are not plain decoding's")


def _schema(engine: Engine) -> None:
    """A grammar's round is two steps, and masks the logits."""
    import_module("llguidance")  # without it, this check is skipped
    plain, drafted = (
        engine.generate(_PROMPT, chain=chain, json_schema=_SCHEMA, **_PARAMS) for chain in (0, 4)
    )
    if drafted.token_ids != plain.token_ids:
        raise AssertionError(f"drafts changed {plain.text!r} to {drafted.text!r}")
    if [type(item) for item in json.loads(plain.text)] != [bool] * 4:
        raise AssertionError(f"{plain.text!r} does not fit the schema")

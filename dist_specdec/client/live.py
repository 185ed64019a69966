"""Translating a sentence again each time that it grows."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dist_specdec.client.streams import Stream
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import make_params, make_request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import RequestError
from dist_specdec.results import Result, Translation

_WORD = re.compile(r"\s*\S+")
_SEED_BITS = 53  # so that a seed is exact in JSON


def check_live(plan: Plan) -> None:
    """Raise a `RequestError` unless the plan's target can translate live."""
    if not plan.target.shape.encoder:
        raise RequestError(
            "live translation needs an encoder-decoder target such as NLLB or T5, "
            f"not {plan.target.shape.architecture}"
        )


class LiveSession:
    """Translates a sentence while it grows. `Engine.live` returns one, for one caller at a time.

    Each translation serves as a free draft of the next. A session holds nothing on the engine, so
    it needs no closing.
    """

    def __init__(self, driver: DriverApi, prefix: str, params: Mapping[str, Any]) -> None:
        check_live(driver.plan())
        if not isinstance(prefix, str):
            raise RequestError(f"prefix must be text, not {prefix!r:.80}")
        self._driver = driver
        self._prefix = prefix
        self._params = dict(params)
        if make_params(params).seed is None:  # sampled updates agree only under the same noise
            self._params["seed"] = secrets.randbits(_SEED_BITS)
        self._last: Result | None = None

    def update(self, text: str) -> Translation:
        """Translate the whole sentence so far. It may differ from the last text in any way."""
        if not (isinstance(text, str) and text.strip()):
            raise RequestError(f"an update is text that is not blank, not {text!r:.80}")
        request = make_request(self._prefix + text, self._params)
        last = self._last
        if last:  # a token that ended it needs no row: the one before it gives the target's own
            ids = last.token_ids[:-1] if last.finish_reason == "stop" else last.token_ids
            request = replace(request, guess=tuple(ids))
        with Stream(partial(self._driver.submit, request)) as stream:
            result = self._last = next(stream).result
        assert result
        stable = _common_words(last.text if last else "", result.text)
        return Translation(result.text, stable, result)

    def reset(self) -> None:
        """Forget the sentence, so that the next update starts a new one."""
        self._last = None


def _common_words(before: str, now: str) -> str:
    """The whole words with which both texts begin."""
    end = 0
    for old, new in zip(_WORD.finditer(before), _WORD.finditer(now), strict=False):
        if old[0] != new[0]:
            break
        end = new.end()
    return now[:end]

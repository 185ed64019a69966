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
from dist_specdec.driver.loop import DriverApi
from dist_specdec.errors import RequestError
from dist_specdec.results import Result, Translation

_WORD = re.compile(r"\s*\S+")


def check_live(plan: Plan) -> None:
    if not plan.target.shape.encoder:
        raise RequestError(
            "live translation needs an encoder-decoder target such as NLLB or T5, "
            f"not {plan.target.shape.architecture}"
        )


class LiveSession:
    """Made by `Engine.live`, for one caller at a time. It holds nothing on the engine."""

    def __init__(self, driver: DriverApi, prefix: str, params: Mapping[str, Any]) -> None:
        check_live(driver.plan())
        if not isinstance(prefix, str):
            raise RequestError(f"prefix must be text, not {prefix!r:.80}")
        self._driver, self._prefix, self._params = driver, prefix, dict(params)
        if make_params(params).seed is None:  # sampled updates agree only under the same noise
            self._params["seed"] = secrets.randbits(53)
        self._last: Result | None = None

    def update(self, text: str) -> Translation:
        """Translate the whole sentence so far. It may differ from the last text in any way."""
        if not (isinstance(text, str) and text.strip()):
            raise RequestError(f"an update is text that is not blank, not {text!r:.80}")
        request, last = make_request(self._prefix + text, self._params), self._last
        if last:  # a token that ended it needs no row: the one before it gives the target's own
            ids = last.token_ids[:-1] if last.finish_reason == "stop" else last.token_ids
            request = replace(request, guess=tuple(ids))
        with Stream(partial(self._driver.submit, request)) as stream:
            result = self._last = next(stream).result
        assert result
        return Translation(result.text, _agreed(last.text if last else "", result.text), result)

    def reset(self) -> None:
        """The next update starts a new sentence."""
        self._last = None


def _agreed(before: str, now: str) -> str:
    end = 0
    for old, new in zip(_WORD.finditer(before), _WORD.finditer(now), strict=False):
        if old[0] != new[0]:
            break
        end = new.end()
    return now[:end]

"""The handle on a running engine."""

import atexit
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from dist_specdec.client.batch import Job, as_finished
from dist_specdec.client.live import LiveSession
from dist_specdec.client.streams import AsyncStream, Stream, Submit
from dist_specdec.config.request import Prompt, make_params, make_request
from dist_specdec.driver.loop import DriverApi
from dist_specdec.errors import RequestError
from dist_specdec.results import Result, Status


class Engine:
    """Made by `start` or `connect`. Any number of threads and tasks may use it at once.

    A prompt is a string, a list of token ids or a list of messages. docs/python.md lists the
    request parameters.
    """

    def __init__(self, driver: DriverApi, stack: ExitStack) -> None:
        self._driver, self._stack = driver, stack
        atexit.register(stack.close)

    def generate(self, prompt: Prompt, **params: Any) -> Result:
        with Stream(self._submit(prompt, params, streams=False)) as stream:
            result = next(stream).result
        assert result
        return result

    async def agenerate(self, prompt: Prompt, **params: Any) -> Result:
        result = (await anext(AsyncStream(self._submit(prompt, params, streams=False)))).result
        assert result
        return result

    def stream(self, prompt: Prompt, **params: Any) -> Stream:
        return Stream(self._submit(prompt, params, streams=True))

    def astream(self, prompt: Prompt, **params: Any) -> AsyncStream:
        return AsyncStream(self._submit(prompt, params, streams=True))

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **params: Any
    ) -> list[Result]:
        """Batched, in order. A prompt that fails comes back with `error` set.

        An item may be a mapping like a line of a prompts file, with parameters of its own.
        """
        if isinstance(prompts, str | Mapping):
            raise RequestError("generate_many takes a list of prompts; for one, use generate")
        make_params(params)
        jobs: list[Job] = []
        for index, item in enumerate(prompts):
            try:
                jobs.append((index, make_request(item, params)))
            except RequestError as error:
                jobs.append((index, error))
        return sorted(as_finished(self._driver, jobs), key=lambda result: result.index)

    def live(self, prefix: str = "", **params: Any) -> LiveSession:
        """A session that translates a growing sentence. `prefix` goes before each update's text."""
        return LiveSession(self._driver, prefix, params)

    def status(self) -> Status:
        return self._driver.status()

    def close(self) -> None:
        """Stop the engine, or only detach if the handle came from `connect`."""
        atexit.unregister(self._stack.close)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, prompt: Prompt, params: Mapping[str, Any], streams: bool) -> Submit:
        return partial(self._driver.submit, replace(make_request(prompt, params), streams=streams))

"""The handle on a running engine."""

import atexit
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from dist_specdec.checkpoint.location import is_folder
from dist_specdec.client.batch import Job, as_finished
from dist_specdec.client.live import LiveSession
from dist_specdec.client.streams import AsyncStream, Stream, Submit
from dist_specdec.config.request import Prompt, make_params, make_request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError, RequestError
from dist_specdec.results import Result, Status


class Engine:
    """A handle on a running engine, which generates text. `start` and `connect` return one.

    A prompt is a string, a list of token ids or a list of chat messages. A string becomes one user
    turn of the chat template unless `raw=True`. `params` are request parameters, such as
    `max_tokens`, `temperature` and `seed`; docs/options.md lists them all.

    Any number of threads and tasks may use a handle at once, and their requests share batches.
    Leaving `with engine:` closes it, and so does the end of the program.
    """

    def __init__(self, driver: DriverApi, stack: ExitStack) -> None:
        self._driver = driver
        self._stack = stack  # closing it stops the engine, or detaches from a named one
        atexit.register(stack.close)

    def generate(self, prompt: Prompt, **params: Any) -> Result:
        """Generate an answer to one prompt, and return it once it is complete.

        Raises `RequestError` if this request is refused or cannot go on (`QueueFullError` if too
        many are waiting), and `EngineError` if the engine is closed or has failed.
        """
        with Stream(self._submitter(prompt, params, streams=False)) as stream:
            result = next(stream).result
        assert result
        return result

    async def agenerate(self, prompt: Prompt, **params: Any) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        result = (await anext(AsyncStream(self._submitter(prompt, params, streams=False)))).result
        assert result
        return result

    def stream(self, prompt: Prompt, **params: Any) -> Stream:
        """Submit one prompt, and return an iterator over its output, with a `Delta` for each round.

        A refusal is raised here, and a later failure by the iterator; the errors are those of
        `generate`. Closing or dropping the stream cancels the request.
        """
        return Stream(self._submitter(prompt, params, streams=True))

    def astream(self, prompt: Prompt, **params: Any) -> AsyncStream:
        """`stream` for asyncio, to be read with `async for`. The first read submits the request."""
        return AsyncStream(self._submitter(prompt, params, streams=True))

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **params: Any
    ) -> list[Result]:
        """Generate answers to many prompts in batches, and return them in the prompts' order.

        An item may be a mapping like a line of a prompts file, with parameters of its own that win
        over `params`: `{"prompt": "Why?", "max_tokens": 8}`. A prompt that fails raises nothing,
        and comes back with `error` set. A full queue is waited out.
        """
        if isinstance(prompts, str | Mapping):
            raise RequestError("generate_many takes a list of prompts; for one, use generate")
        make_params(params)  # a bad shared parameter raises, since it is no one prompt's fault
        jobs: list[Job] = []
        for index, item in enumerate(prompts):
            try:
                jobs.append((index, make_request(item, params)))
            except RequestError as error:
                jobs.append((index, error))
        return sorted(as_finished(self._driver, jobs), key=lambda result: result.index)

    def live(self, prefix: str = "", **params: Any) -> LiveSession:
        """Open a session that translates a sentence again each time that it grows.

        `prefix` goes before each update's text. Raises `RequestError` unless the target is an
        encoder-decoder model.
        """
        return LiveSession(self._driver, prefix, params)

    def update_weights(
        self,
        target: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        """Load other weights of the same shapes, for the target, the drafter or both.

        Each is a folder or a hub id. Open requests finish on the old weights, later ones wait for
        the new, and this returns once those serve. docs/weights.md has the rules and the limits.

        Raises `ConfigError`, usually a `CheckpointError`, if the weights are refused, and the old
        ones then go on serving. Raises `EngineError` if a rank is lost or the engine is closed.
        """
        if target is None and draft is None:
            raise ConfigError("update_weights needs a target, a draft or both")
        self._driver.update_weights(_source("target", target), _source("draft", draft))

    def status(self) -> Status:
        """The engine's state, ranks and load at this moment."""
        return self._driver.status()

    def close(self) -> None:
        """Stop the engine, or only detach if the handle came from `connect`.

        This handle's open requests end in an `EngineError`. Closing again does nothing.
        """
        atexit.unregister(self._stack.close)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submitter(self, prompt: Prompt, params: Mapping[str, Any], streams: bool) -> Submit:
        """Check a request, and return the function with which a stream submits it."""
        return partial(self._driver.submit, replace(make_request(prompt, params), streams=streams))


def _source(name: str, given: object) -> str | None:
    """A folder or a hub id for a driver, whose working folder and home may not be the caller's."""
    if given is None:
        return None
    source = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(source, str) and source):
        raise ConfigError(f"{name} must be a folder or a hub id, not {given!r:.80}", param=name)
    return os.path.abspath(os.path.expanduser(source)) if is_folder(source) else source

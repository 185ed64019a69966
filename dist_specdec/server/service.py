"""What all requests share: the engine, the model, the limits and the metrics."""

import asyncio
import hmac
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.datastructures import Headers

from dist_specdec.driver.loop import DriverApi
from dist_specdec.errors import EngineError
from dist_specdec.results import Status
from dist_specdec.server.errors import ApiError
from dist_specdec.server.metrics import Metrics
from dist_specdec.server.model import Model
from dist_specdec.server.options import ServerOptions

T = TypeVar("T")

STATUS_S = 3
_WORKERS = 4


class Service:
    """Only the event loop changes `held` and `interrupts`."""

    def __init__(self, driver: DriverApi, options: ServerOptions, key: str | None) -> None:
        self.driver, self.options, self._key = driver, options, key
        self.metrics = Metrics()
        self.model: Model | None = None  # until the engine is ready
        self.draining = False
        self.held = 0  # choices of open requests; one that is still being read counts as one
        self.interrupts: set[Callable[[ApiError], None]] = set()  # each ends an open request
        self._workers = ThreadPoolExecutor(_WORKERS, "dist-specdec-http")
        self._asker = ThreadPoolExecutor(1, "dist-specdec-status")  # never behind a long prompt

    def authorize(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self._key))
        if not (same and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            raise ApiError(401, message, "invalid_api_key")

    def open_model(self) -> Model:
        if self.draining:
            raise shutting_down()
        if not self.model:
            raise ApiError(503, "the model is still loading", "model_loading")
        return self.model

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._workers.submit(work, *arguments))

    def ask_status(self) -> Future[Status]:
        return self._asker.submit(self.driver.status)

    async def health(self) -> tuple[str, Status | None]:
        """The word is "ready", or says what is wrong."""
        try:
            status = await asyncio.wait_for(asyncio.wrap_future(self.ask_status()), STATUS_S)
        except (TimeoutError, EngineError):
            return "unreachable", None
        if self.draining:
            return "draining", status
        if status.silent_ranks:
            return "stuck", status
        return (status.state if self.model else "loading"), status

    def close(self) -> None:
        """A call that waits on the driver ends when the driver is closed."""
        for pool in (self._workers, self._asker):
            pool.shutdown(wait=False, cancel_futures=True)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")

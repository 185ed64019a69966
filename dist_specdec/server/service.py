"""What all requests share: the engine, the model, the limits and the metrics."""

import asyncio
import hmac
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.datastructures import Headers

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import EngineError
from dist_specdec.results import Status
from dist_specdec.runtime.workers import Workers
from dist_specdec.server.errors import ApiError
from dist_specdec.server.health import engine_health
from dist_specdec.server.metrics import Metrics
from dist_specdec.server.model import ServedModel
from dist_specdec.server.options import ServerOptions

T = TypeVar("T")

STATUS_S = 3  # a driver that takes longer to give its status is "unreachable"
_WORKERS = 4  # threads that tokenize, submit and render, so that the event loop never blocks


class Service:
    """The state that the routes, the handlers and `Server` share.

    Only the event loop changes `open_choices` and `interrupts`.
    """

    def __init__(self, driver: DriverApi, options: ServerOptions, key: str | None) -> None:
        self.driver = driver
        self.options = options
        self._key = key
        self.metrics = Metrics()
        self.model: ServedModel | None = None  # until the engine is ready
        self.draining = False
        self.open_choices = 0  # a request that is still being read counts as one
        self.interrupts: set[Callable[[ApiError], None]] = set()  # each ends an open request
        self._workers = Workers(_WORKERS)
        # A thread of its own, so that the status never waits behind a long prompt.
        self._status_worker = ThreadPoolExecutor(1, "dist-specdec-status")

    def authorize(self, headers: Headers) -> None:
        """Answer 401 unless the request has the API key, or the server needs none."""
        if self._key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self._key))
        if not (same and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            raise ApiError(401, message, "invalid_api_key")

    def ready_model(self) -> ServedModel:
        """The model, or a 503 while the server is loading or draining."""
        if self.draining:
            raise shutting_down()
        if not self.model:
            raise ApiError(503, "the model is still loading", "model_loading")
        return self.model

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Await blocking work, which runs on a worker thread."""
        return await asyncio.wrap_future(self._workers.submit(work, *arguments))

    def ask_status(self) -> Future[Status]:
        return self._status_worker.submit(self.driver.status)

    def ask_plan(self) -> Future[Plan]:
        return self._workers.submit(self.driver.plan)

    async def health(self) -> tuple[str, Status | None]:
        """The state that /health shows, "ready" or what is wrong, and the engine's status."""
        try:
            status = await asyncio.wait_for(asyncio.wrap_future(self.ask_status()), STATUS_S)
        except (TimeoutError, EngineError):
            return "unreachable", None
        if self.draining:
            return "draining", status
        health = engine_health(status)
        return (health if self.model or health == "stuck" else "loading"), status

    def close(self) -> None:
        """Release the threads without waiting. One that waits on the driver ends with it."""
        self._status_worker.shutdown(wait=False, cancel_futures=True)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")

"""Listening, running and stopping. HTTP has its own thread; the caller's watches the engine."""

import asyncio
import errno
import ipaddress
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Self

import uvicorn

from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.server.app import make_app
from dist_specdec.server.connections import GuardedListener
from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.model import ServedModel
from dist_specdec.server.options import KEY_VARIABLE, STALL_S, ServerOptions
from dist_specdec.server.service import Service, shutting_down

log = logging.getLogger(__name__)

_WATCH_S = 0.5  # between looks at the engine's state
_POLL_S = 0.05  # between looks at whether the drain is over
_LOAD_POLL_S = 0.1  # between reports of progress, and looks for a stop, while loading
_CLOSE_S = 2  # for the last bytes to leave
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so they close first
_BACKLOG = 2048  # connections not yet accepted; uvicorn's own default
_TCP_TIMEOUT_MS = 2 * STALL_S * 1000  # well after the handler has given up on a stalled client


def listen(options: ServerOptions, key: str | None) -> socket.socket:
    """Open the listening socket. It comes first, so that a taken port shows before any loading."""
    host, port = options.host, options.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is taken; give another --port") from None
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit these. The second frees one whose reader has stopped for good.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_TIMEOUT_MS)
    if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("warning: whoever can reach %s can use the model; set %s", host, KEY_VARIABLE)
    return GuardedListener(listener)


def base_url(listener: socket.socket) -> str:
    """The URL to give an OpenAI client."""
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server:
    """The HTTP server around a driver. `dist-specdec serve` enters it, then calls `load` and `run`.

    Inside its `with` it answers, with 503 until `load` has returned.
    """

    def __init__(
        self, driver: DriverApi, listener: socket.socket, options: ServerOptions, key: str | None
    ) -> None:
        self._service = Service(driver, options, key)
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        config = uvicorn.Config(
            make_app(self._service),
            lifespan="off",
            http="h11",  # httptools, if installed, drops the body of a request that offers h2c
            ws="none",
            log_config=None,
            access_log=False,  # it would show paths, which are users' text; see `access`
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_CLOSE_S,
        )
        self._http = uvicorn.Server(config)
        self._listener = listener
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="dist-specdec-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._service.draining = True
        why = as_api_error(error) if isinstance(error, EngineError) else shutting_down()
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._end, why)
            self._thread.join(2 * _CLOSE_S)
        self._service.close()

    def stop(self) -> None:
        """Start the drain, or on a second call cut it short. It never blocks."""
        self._service.draining = True
        self._stops.put(None)

    def load(self, progress: Callable[[float], None]) -> str | None:
        """Wait for the engine. Returns the model's name, or None if the server is stopped first."""
        service = self._service
        driver = service.driver
        while not (service.draining or driver.wait_until_ready(_LOAD_POLL_S)):
            progress(driver.status().loaded)
        asked = service.ask_plan()  # it waits while a driver is replaced, which a stop must not
        while not service.draining:
            if wait([asked], _LOAD_POLL_S).done:
                service.model = ServedModel(asked.result(), service.options.served_model_name)
                return service.model.name
        return None

    def run(self) -> None:
        """Serve until stopped and drained. Raises `EngineError` if every replica ends first."""
        service = self._service
        asked = service.ask_status()  # not awaited: a frozen driver must not hold up a stop
        while not self._stopped(_WATCH_S):
            if not self._thread.is_alive():
                raise EngineError("the HTTP server failed")
            if asked.done():
                status = asked.result()
                asked = service.ask_status()
                if status.state in ("failed", "closed"):
                    raise EngineError(status.error or "the engine was stopped")
        timeout = service.options.drain_timeout
        log.info("Draining: %d open requests have %g s", len(service.interrupts), timeout)
        deadline = time.monotonic() + timeout
        while service.interrupts and time.monotonic() < deadline:
            if self._stopped(_POLL_S):
                break

    def _stopped(self, within: float) -> bool:
        """Wait up to `within` seconds for a call of `stop`, and use it up."""
        try:
            self._stops.get(timeout=within)
        except queue.Empty:
            return False
        return True

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._http.serve([self._listener]))

    def _end(self, why: ApiError) -> None:
        """End the open requests with an error, and then uvicorn. Runs on the event loop."""
        for interrupt in self._service.interrupts:
            interrupt(why)
        self._http.should_exit = True

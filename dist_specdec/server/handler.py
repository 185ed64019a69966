"""Handling a request that has a body: its limits, its errors, and a client that stalls."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dist_specdec.server.access import entry_of
from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.model import ServedModel
from dist_specdec.server.options import STALL_S
from dist_specdec.server.service import Service
from dist_specdec.server.validation import Json

T = TypeVar("T")

# Parsing holds the GIL, and takes many times a body's size in memory. So large bodies take turns,
# in the whole process, and small ones never wait for them.
_LARGE_BODY_BYTES = 256 << 10
_CLIENT_LEFT = 499  # nginx's code for a client that left; it is counted and never seen
_SEND_ERROR_S = 1  # for sending an error, to a client that may have stopped reading
# A large response goes in parts, so that a slow reader is not taken as stalled.
_WRITE_BYTES = 1 << 16
_SLICE = 1 << 15  # items of a list that are encoded in one call, which holds the GIL
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the stream
]


def encode_json(value: Any) -> bytes:
    """Compact JSON in ASCII.

    A message may quote a lone surrogate, and some readers split lines at U+2028.
    """
    return json.dumps(value, separators=(",", ":")).encode()


def _encode_in_slices(fields: Json) -> bytes:
    """As `encode_json`, but other threads get to run while it encodes a list of millions."""

    def encode(value: Any) -> bytes:
        if not isinstance(value, list):
            return encode_json(value)
        slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
        return b"[%b]" % b",".join(encode_json(each)[1:-1] for each in slices)

    pairs = (b"%b:%b" % (encode(name), encode(value)) for name, value in fields.items())
    return b"{%b}" % b",".join(pairs)


def error_response(error: ApiError) -> Response:
    return Response(encode_json(error.body), error.status, error.headers, "application/json")


class Handler:
    """An ASGI application that reads one request's body, for a subclass to answer.

    Its route makes it. It holds a place in the queue's count, and a drain waits for it.
    """

    _large_bodies = ThreadPoolExecutor(2, "dist-specdec-large-prompts")

    def __init__(self, service: Service) -> None:
        self._service = service
        self._reserved = 0  # this request's share of `Service.open_choices`
        self._headers_sent = False
        self._streams = False
        self._interruption: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._entry = entry_of(scope)
        headers = Headers(scope=scope)
        try:
            async with self._interruptible():
                self._service.authorize(headers)
                model = self._service.ready_model()
                self._reserve(1, model.capacity)
                await self._answer(await self._read_body(headers), model)
        except Exception as cause:
            error = self._entry.error = as_api_error(cause)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SEND_ERROR_S):
                    if not self._headers_sent:
                        await error_response(error)(scope, receive, send)
                    elif self._streams:
                        await self._send_events(encode_events([error.body]), last=True)
        finally:
            self._service.open_choices -= self._reserved

    async def _answer(self, body: bytearray, model: ServedModel) -> None:
        raise NotImplementedError

    async def _work_on(self, body: bytearray, work: Callable[[], T]) -> T:
        """Await `work`, which parses `body`, on a worker thread."""
        if len(body) < _LARGE_BODY_BYTES:
            return await self._service.in_thread(work)
        return await asyncio.wrap_future(self._large_bodies.submit(work))

    async def _send_json(self, render: Callable[[], Json]) -> None:
        """Send a whole response, which a worker thread renders."""
        await self._send_encoded(await self._service.in_thread(lambda: encode_json(render())))

    async def _send_encoded(self, data: bytes) -> None:
        length = (b"content-length", b"%d" % len(data))
        await self._send_headers([(b"content-type", b"application/json"), length])
        await self._write(data, last=True)

    async def _start_stream(self) -> None:
        self._streams = True
        await self._send_headers(_STREAM_HEADERS)

    async def _send_events(self, events: bytes, last: bool = False) -> None:
        await self._write(events + _DONE if last else events, last)

    def _reserve(self, count: int, capacity: int) -> None:
        """Count this request as `count` open choices, or refuse it if there is no room.

        The engine limits its queue too, but not bodies on their way in or answers unread.
        """
        limit = f"max_batch + max_queue, over all replicas, is {capacity}"
        if count > capacity:
            raise ApiError(400, f"the request has {count} choices, but {limit}", "invalid_value")
        if self._service.open_choices - self._reserved + count > capacity:
            raise ApiError(429, f"the queue is full ({limit}); retry later", "queue_full")
        self._service.open_choices += count - self._reserved
        self._reserved = count

    def _reserve_until(self, work: asyncio.Future[None]) -> None:
        """Keep this request's share of the count until `work` ends, which may outlast it."""
        count = self._reserved
        self._reserved = 0

        def release(_: object) -> None:
            self._service.open_choices -= count
            if not work.cancelled():
                work.exception()  # which nobody is left to hear of, and asyncio would log

        work.add_done_callback(release)

    async def _read_body(self, headers: Headers) -> bytearray:
        """The whole body. One that is too large is refused as soon as that is known."""
        body = bytearray()
        limit = self._service.options.max_body_size
        size = int(headers.get("content-length", 0))
        async with _stall_timeout("the body did not arrive"):
            while size <= limit:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(_CLIENT_LEFT, "the client left")
                body += message.get("body", b"")
                if (size := len(body)) <= limit and not message.get("more_body"):
                    return body
        raise ApiError(413, f"the body is larger than {limit:,} bytes", "request_too_large")

    async def _send_headers(self, headers: list[tuple[bytes, bytes]]) -> None:
        async with _stall_timeout("the client read nothing"):
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._headers_sent = True

    async def _write(self, data: bytes, last: bool = False) -> None:
        """Send `data`, waiting for room in the socket. A stream is cut only between its events."""
        size = len(data) if self._streams else _WRITE_BYTES
        for start in range(0, len(data), size or 1):
            part = data[start : start + size]
            more = not last or start + size < len(data)
            async with _stall_timeout("the client read nothing"):
                await self._send({"type": "http.response.body", "body": part, "more_body": more})

    async def _watch_for_disconnect(self) -> None:
        await self._receive()  # after the body, nothing comes but the disconnect
        self._interrupt(ApiError(_CLIENT_LEFT, "the client left"))

    @contextlib.asynccontextmanager
    async def _interruptible(self) -> AsyncIterator[None]:
        """A block that `_interrupt` can end with an error, on a disconnect or at shutdown."""
        self._service.interrupts.add(self._interrupt)
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError as error:
            raise self._interruption or error from None
        finally:
            self._service.interrupts.remove(self._interrupt)

    def _interrupt(self, why: ApiError) -> None:
        if not self._interruption:
            self._interruption = why
            self._deadline.reschedule(0)


class JsonHandler(Handler):
    """A `Handler` whose response is a function of the body, and needs nothing of the engine."""

    # These tokenize a text however long it is, which no request for the engine should wait behind.
    _large_bodies = ThreadPoolExecutor(1, "dist-specdec-large-texts")

    def __init__(self, service: Service, respond: Callable[[bytearray, ServedModel], Json]) -> None:
        super().__init__(service)
        self._respond = respond

    async def _answer(self, body: bytearray, model: ServedModel) -> None:
        data = await self._work_on(body, lambda: _encode_in_slices(self._respond(body, model)))
        await self._send_encoded(data)


@contextlib.asynccontextmanager
async def _stall_timeout(problem: str) -> AsyncIterator[None]:
    """A block that waits on the client, and ends in a 408 if the client stalls."""
    try:
        async with asyncio.timeout(STALL_S):
            yield
    except TimeoutError:
        raise ApiError(408, f"{problem} within {STALL_S} s", "timeout") from None


def encode_events(chunks: Iterable[Json]) -> bytes:
    """The chunks as server-sent events."""
    return b"".join(b"data: %b\n\n" % encode_json(chunk) for chunk in chunks)

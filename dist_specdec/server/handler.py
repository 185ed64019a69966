"""Handling one chat or completion request, from its body to its last chunk."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dist_specdec.results import Delta
from dist_specdec.server.answers import Answer
from dist_specdec.server.choices import Choices
from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.options import STALL_S
from dist_specdec.server.parsing import parse_request
from dist_specdec.server.service import Service
from dist_specdec.server.validation import Json

_CLIENT_LEFT = 499  # nginx's code for a client that left; it is counted and never seen
_SEND_ERROR_S = 1  # for sending an error, to a client that may have stopped reading
# A large response goes in parts, so that a slow reader is not taken as stalled.
_WRITE_BYTES = 1 << 16
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the stream
]


def encode_json(value: Json) -> bytes:
    """Compact JSON in ASCII.

    A message may quote a lone surrogate, and some readers split lines at U+2028.
    """
    return json.dumps(value, separators=(",", ":")).encode()


def error_response(error: ApiError) -> Response:
    return Response(encode_json(error.body), error.status, error.headers, "application/json")


class CompletionHandler:
    """An ASGI application that reads, submits and answers one request. Its route makes it.

    However the request ends, its choices are cancelled.
    """

    def __init__(self, service: Service, chat: bool) -> None:
        self._service = service
        self._chat = chat
        self._arrived = time.monotonic()
        self._reserved = 0  # this request's share of `Service.open_choices`
        self._headers_sent = False
        self._streams = False
        self._interruption: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        status = 200
        try:
            async with self._interruptible():
                await self._answer(Headers(scope=scope))
        except Exception as cause:
            error = as_api_error(cause)
            status = error.status
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SEND_ERROR_S):
                    if not self._headers_sent:
                        await error_response(error)(scope, receive, send)
                    elif self._streams:
                        await self._write(_events([error.body]) + _DONE, last=True)
        finally:
            self._service.open_choices -= self._reserved
            self._service.metrics.responses.labels(status).inc()

    async def _answer(self, headers: Headers) -> None:
        service = self._service
        service.authorize(headers)
        model = service.ready_model()
        self._reserve(1, model.capacity)
        parsed = await service.in_thread(
            parse_request, await self._read_body(headers), self._chat, model
        )
        self._reserve(len(parsed.requests), model.capacity)
        choices = Choices(parsed.requests, partial(service.metrics.count, self._arrived))
        watcher = asyncio.create_task(self._watch_for_disconnect())
        try:
            await service.in_thread(choices.submit, service.driver)
            answer = Answer(parsed, model)
            if parsed.streams:
                await self._send_stream(choices, answer, parsed.include_usage)
            else:
                await self._send_whole(choices, answer)
        finally:
            watcher.cancel()
            choices.close()

    async def _send_stream(self, choices: Choices, answer: Answer, include_usage: bool) -> None:
        self._streams = True
        await self._send_headers(_STREAM_HEADERS)
        while True:
            deltas = await choices.take()
            chunks = [chunk for index in deltas for chunk in answer.chunks(index, deltas[index])]
            if not choices.unfinished:
                if include_usage:
                    chunks.append(answer.usage_chunk())
                return await self._write(_events(chunks) + _DONE, last=True)
            await self._write(_events(chunks))
            await choices.pause(self._service.options.stream_interval)

    async def _send_whole(self, choices: Choices, answer: Answer) -> None:
        deltas: dict[int, Delta] = {}
        while choices.unfinished:
            deltas |= await choices.take()
        data = await self._service.in_thread(lambda: encode_json(answer.whole(deltas)))
        length = (b"content-length", b"%d" % len(data))
        await self._send_headers([(b"content-type", b"application/json"), length])
        await self._write(data, last=True)

    def _reserve(self, count: int, capacity: int) -> None:
        """Count this request as `count` open choices, or refuse it if there is no room.

        The engine limits its queue too, but not bodies on their way in or answers unread.
        """
        limit = f"max_batch + max_queue is {capacity}"
        if count > capacity:
            raise ApiError(400, f"the request has {count} choices, but {limit}", "invalid_value")
        if self._service.open_choices - self._reserved + count > capacity:
            raise ApiError(429, f"the queue is full ({limit}); retry later", "queue_full")
        self._service.open_choices += count - self._reserved
        self._reserved = count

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


@contextlib.asynccontextmanager
async def _stall_timeout(problem: str) -> AsyncIterator[None]:
    """A block that waits on the client, and ends in a 408 if the client stalls."""
    try:
        async with asyncio.timeout(STALL_S):
            yield
    except TimeoutError:
        raise ApiError(408, f"{problem} within {STALL_S} s", "timeout") from None


def _events(chunks: Iterable[Json]) -> bytes:
    """The chunks as server-sent events."""
    return b"".join(b"data: %b\n\n" % encode_json(chunk) for chunk in chunks)

"""One completion request, from its body to its last chunk."""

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
from dist_specdec.server.fields import Job, read_job
from dist_specdec.server.messages import Json
from dist_specdec.server.options import STALL_S
from dist_specdec.server.service import Service

_GONE = 499  # nginx's code for a client that left; it is counted and never seen
_LAST_WORDS_S = 1
_SLICE = 1 << 16
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the stream
]


def encode(value: Json) -> bytes:
    """In ASCII: a message may quote a lone surrogate, and some readers split lines at U+2028."""
    return json.dumps(value, separators=(",", ":")).encode()


def error_response(error: ApiError) -> Response:
    return Response(encode(error.body), error.status, error.headers, "application/json")


class Exchange:
    """An ASGI application for one request. However it ends, its choices are cancelled."""

    def __init__(self, service: Service, chat: bool) -> None:
        self._service, self._chat = service, chat
        self._arrived, self._held = time.monotonic(), 0
        self._begun = self._streams = False
        self._interruption: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send, code = receive, send, 200
        try:
            async with self._interruptible():
                await self._answer(Headers(scope=scope))
        except Exception as cause:
            error = as_api_error(cause)
            code = error.status
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_S):
                    if not self._begun:
                        await error_response(error)(scope, receive, send)
                    elif self._streams:
                        await self._write(_events([error.body]) + _DONE, last=True)
        finally:
            self._service.held -= self._held
            self._service.metrics.responses.labels(code).inc()

    async def _answer(self, headers: Headers) -> None:
        service = self._service
        service.authorize(headers)
        model = service.open_model()
        self._hold(1, model.capacity)
        job = await service.off_loop(read_job, await self._read(headers), self._chat, model)
        self._hold(len(job.requests), model.capacity)
        choices = Choices(job.requests, partial(service.metrics.count, self._arrived))
        watcher = asyncio.create_task(self._watch())
        try:
            await service.off_loop(choices.submit, service.driver)
            await (self._stream if job.streams else self._whole)(job, choices, Answer(job, model))
        finally:
            watcher.cancel()
            choices.close()

    async def _stream(self, job: Job, choices: Choices, answer: Answer) -> None:
        self._streams = True
        await self._begin(_STREAM_HEADERS)
        while True:
            deltas = await choices.take()
            chunks = [chunk for each in deltas.items() for chunk in answer.chunks(*each)]
            if not choices.unfinished:
                chunks += [answer.usage_chunk()] if job.with_usage else []
                return await self._write(_events(chunks) + _DONE, last=True)
            await self._write(_events(chunks))
            await choices.rest(self._service.options.stream_interval)

    async def _whole(self, job: Job, choices: Choices, answer: Answer) -> None:
        deltas: dict[int, Delta] = {}
        while choices.unfinished:
            deltas |= await choices.take()
        data = await self._service.off_loop(lambda: encode(answer.whole(deltas)))
        length = (b"content-length", b"%d" % len(data))
        await self._begin([(b"content-type", b"application/json"), length])
        await self._write(data, last=True)

    def _hold(self, count: int, capacity: int) -> None:
        """The engine limits its queue too, but not bodies on their way in or answers unread."""
        limit = f"max_batch + max_queue is {capacity}"
        if count > capacity:
            raise ApiError(400, f"the request has {count} choices, but {limit}", "invalid_value")
        if self._service.held - self._held + count > capacity:
            raise ApiError(429, f"the queue is full ({limit}); retry later", "queue_full")
        self._service.held += count - self._held
        self._held = count

    async def _read(self, headers: Headers) -> bytearray:
        body, limit = bytearray(), self._service.options.max_body_size
        size = int(headers.get("content-length", 0))
        async with _patience("the body did not arrive"):
            while size <= limit:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(_GONE, "the client left")
                body += message.get("body", b"")
                if (size := len(body)) <= limit and not message.get("more_body"):
                    return body
        raise ApiError(413, f"the body is larger than {limit:,} bytes", "request_too_large")

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        async with _patience("the client read nothing"):
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._begun = True

    async def _write(self, data: bytes, last: bool = False) -> None:
        """Each send waits for room in the socket. A stream is cut only between its events."""
        size = len(data) if self._streams else _SLICE
        for start in range(0, len(data), size or 1):
            part, more = data[start : start + size], not last or start + size < len(data)
            async with _patience("the client read nothing"):
                await self._send({"type": "http.response.body", "body": part, "more_body": more})

    async def _watch(self) -> None:
        await self._receive()  # after the body, nothing comes but the disconnect
        self._interrupt(ApiError(_GONE, "the client left"))

    @contextlib.asynccontextmanager
    async def _interruptible(self) -> AsyncIterator[None]:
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
async def _patience(problem: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(STALL_S):
            yield
    except TimeoutError:
        raise ApiError(408, f"{problem} within {STALL_S} s", "timeout") from None


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % encode(chunk) for chunk in chunks)

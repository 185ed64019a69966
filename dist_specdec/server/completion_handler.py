"""Handling one chat or completion request, from its body to its last chunk."""

import asyncio
import time
from functools import partial

from starlette.types import Receive, Scope, Send

from dist_specdec.results import Delta
from dist_specdec.server.answers import Answer
from dist_specdec.server.choices import Choices
from dist_specdec.server.handler import Handler, encode_events
from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import parse_request
from dist_specdec.server.service import Service


class CompletionHandler(Handler):
    """The `Handler` that submits a request's choices to the engine, and sends their output.

    However the request ends, its choices are cancelled.
    """

    def __init__(self, service: Service, chat: bool) -> None:
        super().__init__(service)
        self._chat = chat
        self._arrived = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        error = self._entry.error
        self._service.metrics.responses.labels(error.status if error else 200).inc()

    async def _answer(self, body: bytearray, model: ServedModel) -> None:
        service = self._service
        parsed = await self._work_on(body, partial(parse_request, body, self._chat, model))
        body.clear()  # it may be large, and the request may be open for long
        self._reserve(len(parsed.requests), model.capacity)
        self._entry.prompt_tokens = sum(len(each.prompt) for each in parsed.requests[:: parsed.n])
        answer = Answer(parsed, model)
        choices = Choices(parsed.requests, partial(service.metrics.count, self._arrived))
        watcher = asyncio.create_task(self._watch_for_disconnect())
        submission = asyncio.create_task(service.in_thread(choices.submit, service.driver))
        try:
            await asyncio.shield(submission)
            if parsed.streams:
                await self._send_stream(choices, answer, parsed.include_usage)
            else:
                await self._send_whole(choices, answer)
        finally:
            watcher.cancel()
            choices.close()
            if not submission.done():  # or clients that give up and retry would pile up threads
                self._reserve_until(submission)

    async def _send_stream(self, choices: Choices, answer: Answer, include_usage: bool) -> None:
        def render(deltas: dict[int, Delta]) -> bytes:
            return encode_events(answer.chunks(deltas))

        await self._start_stream()
        while True:
            deltas = await self._take(choices)
            if answer.repeats_a_prompt(deltas):
                events = await self._service.in_thread(render, deltas)
            else:
                events = render(deltas)
            if not choices.unfinished:
                if include_usage:
                    events += encode_events([answer.usage_chunk()])
                return await self._send_events(events, last=True)
            await self._send_events(events)
            await choices.pause(self._service.options.stream_interval)

    async def _send_whole(self, choices: Choices, answer: Answer) -> None:
        deltas: dict[int, Delta] = {}
        while choices.unfinished:
            deltas |= await self._take(choices)
        await self._send_json(lambda: answer.whole(deltas))

    async def _take(self, choices: Choices) -> dict[int, Delta]:
        """The next deltas, counted for the access log."""
        deltas = await choices.take()
        self._entry.completion_tokens += sum(len(delta.token_ids) for delta in deltas.values())
        return deltas

"""A Ray Serve deployment that streams, and adds engines as the load grows.

    serve run --address auto examples.ray_serve:build config=engine.yaml max_engines=4
    curl -N 127.0.0.1:8000 -d '{"prompt": "Why is the sky blue?", "max_tokens": 64}'

A POST takes a prompt and request parameters, and answers with a line of JSON for each round.
A GET answers with the status of one of the engines.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

import yaml
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

import dist_specdec


# The engine reserves its ranks' CPUs and GPUs itself, and could not use any that were asked for
# here. Serve's default of 5 requests at a time would leave its batch nearly empty.
@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=64)
class Generator:
    """A Serve replica that owns an engine."""

    async def __init__(self, options: dict) -> None:
        # `start` and `status` block, so they stay off the event loop that all requests share.
        self.engine = await asyncio.to_thread(dist_specdec.start, **options)

    async def check_health(self) -> None:
        """Have Serve replace an engine that has failed for good. One that recovers is healthy."""
        status = await asyncio.to_thread(self.engine.status)
        if status.state == "failed":
            raise dist_specdec.EngineError(status.error)

    async def __call__(self, request: Request) -> Response:
        if request.method == "GET":
            return JSONResponse(asdict(await asyncio.to_thread(self.engine.status)))
        try:
            stream = self.engine.astream(**await request.json())
            first = await anext(stream)  # this submits it, while a refusal can still set the status
        except dist_specdec.QueueFullError as error:
            return JSONResponse({"error": str(error)}, 429)
        except dist_specdec.EngineError as error:
            return JSONResponse({"error": str(error)}, 503)
        except (dist_specdec.RequestError, TypeError, ValueError) as error:
            return JSONResponse({"error": str(error)}, 400)
        return StreamingResponse(self._lines(first, stream), media_type="application/x-ndjson")

    async def _lines(
        self, first: dist_specdec.Delta, rest: AsyncIterator[dist_specdec.Delta]
    ) -> AsyncIterator[str]:
        """The response's lines. Serve cancels this when the client leaves, which ends `rest`."""

        def line(delta: dist_specdec.Delta) -> str:
            return json.dumps({"text": delta.text, "finish_reason": delta.finish_reason}) + "\n"

        async with aclosing(rest):
            yield line(first)
            try:
                async for delta in rest:
                    yield line(delta)
            except dist_specdec.Error as error:
                yield json.dumps({"error": str(error), "finish_reason": "error"}) + "\n"


def build(arguments: dict[str, str]) -> serve.Application:
    """The application, from the KEY=VALUE words of `serve run`."""
    options = yaml.safe_load(Path(arguments["config"]).read_text())
    scaling = {
        "min_replicas": 1,
        "max_replicas": int(arguments.get("max_engines", 1)),
        "target_ongoing_requests": 24,  # somewhat under max_batch
    }
    return Generator.options(autoscaling_config=scaling).bind(options)

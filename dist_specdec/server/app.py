"""The HTTP routes, as a Starlette application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from dist_specdec.server import tokenizing
from dist_specdec.server.access import AccessLog, entry_of
from dist_specdec.server.completion_handler import CompletionHandler
from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.handler import JsonHandler, encode_json, error_response
from dist_specdec.server.health import replica_health
from dist_specdec.server.metrics import CONTENT_TYPE
from dist_specdec.server.service import Service
from dist_specdec.server.validation import Json


def make_app(service: Service) -> ASGIApp:
    """All routes. Those that take a body hand each request to a `Handler`."""

    async def chat(_: Request) -> CompletionHandler:
        return CompletionHandler(service, chat=True)

    async def completions(_: Request) -> CompletionHandler:
        return CompletionHandler(service, chat=False)

    async def tokenize(_: Request) -> JsonHandler:
        return JsonHandler(service, tokenizing.tokenize)

    async def detokenize(_: Request) -> JsonHandler:
        return JsonHandler(service, tokenizing.detokenize)

    async def models(request: Request) -> Response:
        service.authorize(request.headers)
        model = service.ready_model()
        card = {"id": model.name, "object": "model", "created": model.created}
        card |= {"owned_by": "dist-specdec", "max_model_len": model.max_seq_len}
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [card]})
        model.check_name(request.path_params["name"])
        return _json(card)

    async def health(_: Request) -> Response:
        """Report readiness. This route needs no key, so it names no host, process or error."""
        state, status = await service.health()
        body: Json = {"status": state, "silent_ranks": [], "replicas": []}
        if status:
            body["silent_ranks"] = status.silent_ranks
            body["replicas"] = [
                {"status": replica_health(replica), "silent_ranks": replica.silent_ranks}
                for replica in status.replicas
            ]
        return _json(body, 200 if state == "ready" else 503)

    async def live(_: Request) -> Response:
        """Report liveness: that the event loop turns, whatever the state of the engine."""
        return _json({"status": "alive"})

    async def metrics(request: Request) -> Response:
        service.authorize(request.headers)
        state, status = await service.health()
        text = service.metrics.render(state == "ready", service.open_choices, status)
        return Response(text, media_type=CONTENT_TYPE)

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ]
    polled = [Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    refusals = {ApiError: _refuse, HTTPException: _refuse}
    return AccessLog(Starlette(routes=routes + polled, exception_handlers=refusals), routes, polled)


async def _refuse(request: Request, cause: Exception) -> Response:
    """Answer in OpenAI's shape, also for Starlette's own errors, such as an unknown path."""
    if isinstance(cause, HTTPException):
        message = f"{cause.detail}: {request.method} {request.scope['path']:.200}"
        error = ApiError(cause.status_code, message)
        error.headers = dict(cause.headers or {})
    else:
        error = as_api_error(cause)
    entry_of(request.scope).error = error
    return error_response(error)


def _json(body: Json, status: int = 200) -> Response:
    return Response(encode_json(body), status, media_type="application/json")

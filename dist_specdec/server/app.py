"""The HTTP routes, as a Starlette application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.handler import CompletionHandler, encode_json, error_response
from dist_specdec.server.metrics import CONTENT_TYPE
from dist_specdec.server.service import Service
from dist_specdec.server.validation import Json


def make_app(service: Service) -> Starlette:
    """All routes. The two that generate hand each request to a `CompletionHandler`."""

    async def chat(_: Request) -> CompletionHandler:
        return CompletionHandler(service, chat=True)

    async def completions(_: Request) -> CompletionHandler:
        return CompletionHandler(service, chat=False)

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
        body = {"status": state, "silent_ranks": status.silent_ranks if status else []}
        return _json(body, 200 if state == "ready" else 503)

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
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})


async def _refuse(request: Request, error: Exception) -> Response:
    """Answer in OpenAI's shape, also for Starlette's own errors, such as an unknown path."""
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    response = error_response(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


def _json(body: Json, status: int = 200) -> Response:
    return Response(encode_json(body), status, media_type="application/json")

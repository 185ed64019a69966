"""Request ids, and the access log: a line for each request, with none of its user's text."""

import logging
import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPMethod, HTTPStatus

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dist_specdec.server.errors import ApiError

log = logging.getLogger(__name__)

_HEADER = "x-request-id"
_SCOPE_KEY = "dist_specdec.access"
# An id goes into the log, so it must not hold a sentence or look like more of the log's fields.
_SANE_ID = re.compile(r"[\w.:/@+-]{1,128}={0,2}", re.ASCII)
# Behind a proxy on this host, uvicorn takes the client from a header, in which anything may stand.
_ADDRESS = re.compile(r"[0-9a-fA-F.:]{2,45}")


@dataclass
class AccessEntry:
    """What the log says of one request. Its route finds it with `entry_of`, and adds to it."""

    request_id: str
    status: int | None = None  # as sent with the headers
    error: ApiError | None = None  # which may come later, in a stream
    prompt_tokens: int = 0
    completion_tokens: int = 0


def entry_of(scope: Scope) -> AccessEntry:
    return scope[_SCOPE_KEY]


class AccessLog:
    """ASGI middleware that gives each response an X-Request-Id, and logs each request as it ends.

    The `polled` routes, which monitors call every few seconds, are logged at the debug level.
    """

    def __init__(self, app: ASGIApp, routes: list[Route], polled: list[Route]) -> None:
        self._app = app
        self._routes = routes + polled
        self._polled = polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        given = Headers(scope=scope).get(_HEADER, "")
        entry = AccessEntry(given if _SANE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")
        scope[_SCOPE_KEY] = entry

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                header = (_HEADER.encode(), entry.request_id.encode())
                message = {**message, "headers": [*message["headers"], header]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._log(scope, entry, time.monotonic() - started)

    def _log(self, scope: Scope, entry: AccessEntry, seconds: float) -> None:
        """Write the line. It has the route's pattern and the error's code, not path and message."""
        route = next((each for each in self._routes if each.path_regex.match(scope["path"])), None)
        status = entry.error.status if entry.error else entry.status
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:  # so that its id follows the traceback
            level = logging.ERROR
        elif route in self._polled and not entry.error:
            level = logging.DEBUG
        else:
            level = logging.INFO
        if not log.isEnabledFor(level):
            return
        host = scope["client"][0] if scope.get("client") else ""
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": entry.request_id,
            "client": host if _ADDRESS.fullmatch(host) else None,
            "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else None,
            "route": route and route.path_format,
            "status": status,
            "code": entry.error and entry.error.code,
            "prompt_tokens": entry.prompt_tokens,
            "completion_tokens": entry.completion_tokens,
            "seconds": f"{seconds:.3f}",
        }
        words = (f"{key}={'-' if value is None else value}" for key, value in fields.items())
        log.log(level, "%s", " ".join(words))

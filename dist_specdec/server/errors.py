"""Failures, in OpenAI's shape."""

import logging
import traceback
from typing import Any

from dist_specdec.errors import EngineError, QueueFullError, RequestError
from dist_specdec.text.length import PromptTooLong

log = logging.getLogger(__name__)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    """An HTTP error response. Any part of the server raises it, and the route sends its `body`."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def invalid(param: str, problem: str) -> ApiError:
    """The 400 for a wrong value. `problem` continues a sentence that `param` begins."""
    return ApiError(400, f"{param} {problem}", "invalid_value", param)


def unsupported(param: str, why: str) -> ApiError:
    """The 400 for a field or value that this server does not implement."""
    return ApiError(400, f"{param} is not supported: {why}", "unsupported_parameter", param)


def as_api_error(error: Exception) -> ApiError:
    """The response for any exception. One of no known class is a bug: it is logged, and is 500."""
    match error:
        case ApiError():
            return error
        case QueueFullError():
            return ApiError(429, str(error), "queue_full")
        case PromptTooLong():
            return ApiError(400, str(error), "context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error), "invalid_value", error.param)
        case EngineError():
            return ApiError(503, str(error), "engine_unavailable")
        case RecursionError():
            return ApiError(400, "the body is nested too deep", "invalid_json")
    # The message may quote a request, so it is escaped and cut.
    where = "".join(traceback.format_tb(error.__traceback__))
    quoted = repr(error)[:500].encode("unicode_escape").decode()
    log.error("A request failed:\n%s%s", where, quoted)
    return ApiError(500, "the server failed on this request; see its log", "internal_error")

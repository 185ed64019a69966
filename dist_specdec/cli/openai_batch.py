"""OpenAI's batch files, in which each line holds the body of an HTTP request.

The server's own parser reads the bodies, so they mean what they mean to `serve`. That part of the
server needs nothing from the `serve` extra.
"""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import CONSTRAINTS, Request, make_params
from dist_specdec.config.validation import unknown
from dist_specdec.errors import RequestError
from dist_specdec.server.bodies import ENGINE_PARAMETERS
from dist_specdec.server.errors import ApiError
from dist_specdec.server.model import ServedModel
from dist_specdec.server.output_forms import OutputFormFields
from dist_specdec.server.parsing import parse_request
from dist_specdec.server.validation import Json, without_nulls

log = logging.getLogger(__name__)

_KEYS = ("custom_id", "method", "url", "body", "id", "category")
_IS_CHAT = {"/chat/completions": True, "/completions": False}  # Azure's files leave out the /v1
# The parser's `max_seq_len`. The engine applies the true one, so a prompt that is too long fails
# alone. This is also a chat's default `max_tokens`, and so part of output files' fingerprints.
_NO_LIMIT = 2**31 - 1


class OpenAiBatch:
    """Turns the lines of a batch file into requests, for `read_prompts`.

    A parameter comes from the body, or else from the flags in `defaults`, or else is OpenAI's
    default. `plan` is called at the first such line, since other files are read before planning.
    """

    def __init__(self, plan: Callable[[], Plan], defaults: Mapping[str, Any]) -> None:
        self._plan = plan
        self._flags = make_params(defaults)

    @cached_property
    def _model(self) -> ServedModel:
        log.info("In an OpenAI batch file, what no body or flag sets has the defaults of `serve`")
        return ServedModel(replace(self._plan(), max_seq_len=_NO_LIMIT), None)

    def __call__(self, line: Mapping[str, Any]) -> list[Request]:
        """A request for each choice: one, unless the body has `n` or a list of prompts."""
        body, chat = _unwrap(line)
        body.pop("model", None)  # the target runs, whatever model the file was written for
        if body.get("echo") is True:  # a result line has only the output's text
            message = "echo is not supported in a batch file; use prompt_logprobs"
            raise RequestError(message, param="echo")
        data = json.dumps(self._flags_for(body, chat) | body).encode()
        try:
            requests = parse_request(data, chat, self._model).requests
        except ApiError as error:
            raise RequestError(str(error), param=error.param) from None
        return [self._for_a_result_line(request, bool(body.get("tools"))) for request in requests]

    def _flags_for(self, body: Json, chat: bool) -> Json:
        """The flags as fields of a body, without those that this one sets under another name."""
        names = self._flags.model_fields_set & ENGINE_PARAMETERS
        if "max_completion_tokens" in body:
            names.discard("max_tokens")
        if body.keys() & OutputFormFields.model_fields:
            names -= set(CONSTRAINTS)
        if not chat:
            names.discard("chat_template_kwargs")
        return self._flags.model_dump(include=names)

    def _for_a_result_line(self, request: Request, has_tools: bool) -> Request:
        """Undo what only an HTTP response needs. A tool call keeps its marks in the text."""
        logprobs = request.params.logprobs
        changes = {
            "trace": self._flags.trace,
            "logprobs": self._flags.logprobs if logprobs is None else logprobs,
        }
        return replace(
            request,
            params=request.params.model_copy(update=changes),
            streams=False,
            kept_tokens=request.kept_tokens if has_tools else (),
        )


def _unwrap(line: Mapping[str, Any]) -> tuple[Json, bool]:
    """A line's body, and whether it is a chat's. Some providers' files have no method or url."""
    for key in line:
        if key not in _KEYS:
            raise RequestError(unknown("key", key, _KEYS))
    if str(line.get("method") or "POST").upper() != "POST":
        raise RequestError(f"'method' must be POST, not {line['method']!r:.80}")
    if not isinstance(line["body"], dict):
        raise RequestError("'body' must be a JSON object")
    body = without_nulls(line["body"])
    if not (url := line.get("url")):
        return body, "messages" in body
    if (chat := _IS_CHAT.get(str(url).removeprefix("/v1"))) is None:
        raise RequestError(
            f"the url {url!r:.80} is not supported, only /v1/chat/completions and /v1/completions"
        )
    return body, chat

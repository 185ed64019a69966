"""From the bytes of an HTTP request's body to the engine's requests."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import NoReturn

from dist_specdec.config.request import Request, make_params, make_request
from dist_specdec.server.bodies import ENGINE_PARAMETERS, Body, ChatBody, CompletionBody
from dist_specdec.server.chat import chat_request
from dist_specdec.server.errors import ApiError, invalid
from dist_specdec.server.model import ServedModel
from dist_specdec.server.validation import InvalidField, Json, parse, without_nulls

# OpenAI's defaults, where they are not the engine's.
_TEMPERATURE = 1
_COMPLETION_MAX_TOKENS = 16
_SEED_BITS = 53  # as many as are exact in any client's JSON


@dataclass(frozen=True)
class ParsedRequest:
    """An accepted HTTP request: what the handler submits, and how `Answer` reports it."""

    chat: bool
    requests: list[Request]  # one a choice: `n` for the first prompt, then `n` for the next
    n: int
    streams: bool
    include_usage: bool  # at the end of a stream
    return_token_ids: bool


def parse_request(data: bytes | bytearray, chat: bool, model: ServedModel) -> ParsedRequest:
    """Check a body and encode its prompts.

    Prompts are tokenized here, so that a long one never holds up the link to the driver.
    """
    fields = _decode_json(data)
    if isinstance(name := fields.get("model"), str):
        model.check_name(name)
    try:
        body = parse(ChatBody, fields) if chat else parse(CompletionBody, fields)
    except InvalidField as error:
        raise error.as_api_error() from None
    body.refuse_other_fields(fields)
    values = _engine_parameters(fields, body)
    if isinstance(body, ChatBody):
        per_prompt = [_chat_request(body, values, model)]
    else:
        per_prompt = _completion_requests(body, values, model)

    per_choice = []
    for request in per_prompt:
        prompt = request.prompt if chat else model.encoder.encode(request)
        encoded = replace(request, prompt=prompt, streams=body.stream)
        per_choice += [_seed_choice(encoded, number) for number in range(body.n)]
    return ParsedRequest(
        chat=chat,
        requests=per_choice,
        n=body.n,
        streams=body.stream,
        include_usage=body.stream_options.include_usage,
        return_token_ids=body.return_token_ids,
    )


def _decode_json(data: bytes | bytearray) -> Json:
    """The body's fields, without those that are null."""
    try:
        fields = json.loads(data, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object", "invalid_json")
    return without_nulls(fields)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _engine_parameters(fields: Json, body: Body) -> Json:
    """The values for `Params` that both routes share, not yet checked."""
    # The trace is what counts the drafts behind a rejected one.
    values: Json = {"temperature": _TEMPERATURE, "trace": True}
    values |= {key: fields[key] for key in ENGINE_PARAMETERS & fields.keys()}
    if values.get("stop") == "":
        del values["stop"]
    if (schema := body.response_format.output_schema()) is not None:
        values["json_schema"] = schema
    return values


def _chat_request(body: ChatBody, values: Json, model: ServedModel) -> Request:
    limits = [limit for limit in (body.max_tokens, body.max_completion_tokens) if limit]
    values = values | {
        "max_tokens": min(limits, default=model.max_seq_len),
        "logprobs": body.top_logprobs if body.logprobs else None,
    }
    params = make_params(values)
    if taken := params.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise invalid("chat_template_kwargs", f"cannot set {min(taken)}; it is a field of its own")

    return chat_request(body.messages, body, values, model)


def _completion_requests(body: CompletionBody, values: Json, model: ServedModel) -> list[Request]:
    values = {
        "max_tokens": _COMPLETION_MAX_TOKENS,
        **values,
        "raw": True,
        "logprobs": body.logprobs,
    }
    # A schema lets the model think first, and the thought must stay out of the JSON.
    delimiters = model.thought_delimiters if "json_schema" in values else ()
    return [replace(make_request(prompt, values), kept_tokens=delimiters) for prompt in body.prompt]


def _seed_choice(request: Request, number: int) -> Request:
    """The request for a prompt's choice `number`. All but the first get a hash of the seed.

    Counting up would share choices between seeds 1 and 2.
    """
    if not number or request.params.seed is None:
        return request
    digest = hashlib.sha256(f"{request.params.seed}/{number}".encode()).digest()
    seed = int.from_bytes(digest[:8]) >> (64 - _SEED_BITS)
    return replace(request, params=request.params.model_copy(update={"seed": seed}))

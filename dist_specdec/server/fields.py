"""From a request's body to the engine's requests. A field is used, harmless or refused."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from dist_specdec.config.request import Params, Request, make_params, make_request
from dist_specdec.server.calls import CALL_CLOSE, CALL_MARKS
from dist_specdec.server.errors import ApiError, invalid, unsupported
from dist_specdec.server.messages import Json, read_messages, read_tools
from dist_specdec.server.model import Model
from dist_specdec.server.options import MAX_N, MAX_PROMPTS, MAX_TOP_LOGPROBS

_PARAMS = Params.model_fields.keys() - {"logprobs", "raw", "trace"}
_HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Fields that are not implemented: the values that ask for nothing, and what to say of any other.
_NEUTRAL: dict[str, tuple[list[Any], str]] = {
    "logit_bias": ([{}], "logits cannot be biased"),
    "store": ([False], "nothing is stored"),
    "echo": ([False], "the prompt is not echoed or scored"),
    "suffix": ([""], "the model cannot insert"),
    "best_of": ([1], "use n, with logprobs"),
    "modalities": ([["text"]], "the model writes only text"),
    "verbosity": (["medium"], "ask for it in the prompt"),
    "functions": ([[]], "use tools"),
    "function_call": (["none"], "use tools"),
    "reasoning_effort": ([], "set enable_thinking in chat_template_kwargs"),
}
_KINDS = {bool: "true or false", int: "an integer", str: "a string", dict: "an object"}


@dataclass(frozen=True)
class Job:
    """A request for each choice: `n` for the first prompt, then `n` for the next."""

    chat: bool
    requests: list[Request]
    n: int
    streams: bool
    with_usage: bool  # at the end of a stream
    with_ids: bool


def read_job(data: bytes | bytearray, chat: bool, model: Model) -> Job:
    """Prompts are tokenized here, so that a long one never holds up the link to the driver."""
    body = _parse(data)
    check_model(_take(body, "model", str, model.name), model)
    n = _count(body, "n", 1, MAX_N) or 1
    streams, with_ids = (_take(body, key, bool, False) for key in ("stream", "return_token_ids"))
    with_usage = _read_stream_options(_take(body, "stream_options", dict, {}))
    given = {key: body.pop(key) for key in _PARAMS & body.keys()}
    if given.get("stop") == "":
        del given["stop"]
    if (schema := _read_format(_take(body, "response_format", dict, {"type": "text"}))) is not None:
        if "json_schema" in given:
            raise invalid("json_schema", "cannot be given with response_format")
        given["json_schema"] = schema
    # The trace is what counts the drafts behind a rejected one.
    values = {"temperature": 1, "trace": True} | given
    firsts = [_read_chat(body, values, model)] if chat else _read_completion(body, values, model)
    _refuse_the_rest(body)
    requests = []
    for first in firsts:
        prompt = model.encoder.encode(first)
        if chat and model.tool_history:
            prompt = model.reopen_turn(prompt, first.params.chat_template_kwargs)
        encoded = replace(first, prompt=prompt, streams=streams)
        requests += [_choice(encoded, number) for number in range(n)]
    return Job(chat, requests, n, streams, with_usage, with_ids)


def check_model(name: str, model: Model) -> None:
    if name != model.name:
        message = f"the model {name!r:.200} does not exist; this server has {model.name!r}"
        raise ApiError(404, message, "model_not_found", "model")


def _read_chat(body: Json, values: Json, model: Model) -> Request:
    messages = read_messages(body.pop("messages", None))
    tools = read_tools(body.pop("tools", []))
    if (choice := body.pop("tool_choice", "auto")) not in ("auto", "none"):
        raise unsupported("tool_choice", "a call cannot be forced; use 'auto' or 'none'")
    tools = tools if choice == "auto" else []
    parallel = _take(body, "parallel_tool_calls", bool, True)
    top = _count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if _take(body, "logprobs", bool, False):
        values["logprobs"] = top or 0
    elif top:
        raise invalid("top_logprobs", "needs logprobs to be true")
    limits = [_count(values, "max_tokens", 1), _count(body, "max_completion_tokens", 1)]
    values["max_tokens"] = min(filter(None, limits), default=model.max_seq_len)

    params, marks = make_params(values), model.thought_marks
    if taken := params.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise invalid("chat_template_kwargs", f"cannot set {min(taken)}; it is a field of its own")
    if tools or any("tool_calls" in message for message in messages):
        if not model.tool_history:
            why = "this model's tokenizer and chat template do not have Gemma 4's tool calls"
            raise unsupported("tools" if tools else "tool_calls", why)
        messages = model.tool_history(messages)
    if tools:
        if params.json_schema is not None:
            raise unsupported("response_format", "a schema leaves no room for tool calls")
        marks += CALL_MARKS
        values["chat_template_kwargs"] = params.chat_template_kwargs | {"tools": tools}
        if not parallel:
            closes = model.tokenizer.token_to_id(CALL_CLOSE)
            values["stop_token_ids"] = [*params.stop_token_ids, closes]
    return replace(make_request(messages, values), marks=marks)


def _read_completion(body: Json, values: Json, model: Model) -> list[Request]:
    if values.get("chat_template_kwargs"):
        raise unsupported("chat_template_kwargs", "a completion uses no template")
    values = {"max_tokens": 16, "raw": True} | values
    values["logprobs"] = _count(body, "logprobs", 0, MAX_TOP_LOGPROBS)
    given = body.pop("prompt", None)
    prompts = [given] if _is_prompt(given) else given
    if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
        raise invalid("prompt", "must be a string, a list of token ids, or a list of either")
    if len(prompts) > MAX_PROMPTS:
        raise invalid("prompt", f"holds {len(prompts)} prompts, and the limit is {MAX_PROMPTS}")
    # A schema lets the model think first, and the thought must stay out of the JSON.
    marks = model.thought_marks if "json_schema" in values else ()
    return [replace(make_request(prompt, values), marks=marks) for prompt in prompts]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )


def _read_format(given: Json) -> Json | None:
    match {key: value for key, value in given.items() if value is not None}:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return schema
    raise invalid("response_format", "must be text, json_object, or json_schema with a schema")


def _read_stream_options(given: Json) -> bool:
    for key, value in given.items():
        if key not in ("include_usage", "include_obfuscation") and value:
            raise unsupported(f"stream_options.{key:.80}", "this server has no such option")
    if not isinstance(wanted := given.get("include_usage"), bool | None):
        raise invalid("stream_options.include_usage", f"must be {_KINDS[bool]}")
    return bool(wanted)


def _refuse_the_rest(body: Json) -> None:
    for key in sorted(body.keys() - _HARMLESS):
        neutral, why = _NEUTRAL.get(key, ([], "this route has no such field"))
        if body[key] not in neutral:
            raise unsupported(key[:80], why)


def _choice(request: Request, number: int) -> Request:
    """Later choices hash the seed. Counting up would share choices between seeds 1 and 2."""
    if not number or request.params.seed is None:
        return request
    digest = hashlib.sha256(f"{request.params.seed}/{number}".encode()).digest()
    seed = int.from_bytes(digest[:8]) >> 11  # 53 bits are exact in any client's JSON
    return replace(request, params=request.params.model_copy(update={"seed": seed}))


def _parse(data: bytes | bytearray) -> Json:
    """A null is the same as leaving the field out."""
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}", "invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object", "invalid_json")
    return {key: value for key, value in body.items() if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _take(body: Json, key: str, kind: type, default: Any) -> Any:
    if key in body and type(body[key]) is not kind:
        raise invalid(key, f"must be {_KINDS[kind]}")
    return body.pop(key, default)


def _count(body: Json, key: str, least: int, most: int | None = None) -> int | None:
    value: int | None = _take(body, key, int, None)
    if value is not None and not least <= value <= (most or value):
        raise invalid(
            key, f"must be from {least} to {most}" if most else f"must be {least} or more"
        )
    return value

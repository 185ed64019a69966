"""From the bytes of an HTTP request's body to the engine's requests."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import NoReturn

from dist_specdec.config.request import Params, Request, make_params
from dist_specdec.server.bodies import ENGINE_PARAMETERS, Body, ChatBody, CompletionBody
from dist_specdec.server.chat import chat_request
from dist_specdec.server.errors import ApiError, invalid
from dist_specdec.server.model import ServedModel
from dist_specdec.server.options import MAX_PROMPT_LOGPROBS
from dist_specdec.server.other_fields import refuse_other_fields
from dist_specdec.server.validation import InvalidField, Json, M, parse, without_nulls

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
    continuous_usage: bool  # in every chunk
    return_token_ids: bool
    prompt_logprobs: int | None  # how many top tokens the field of that name shows
    echoes: list[str]  # with `echo`, each prompt's text


def parse_request(data: bytes | bytearray, chat: bool, model: ServedModel) -> ParsedRequest:
    """Check a body and encode its prompts.

    Prompts are tokenized here, so that a long one never holds up the link to the driver.
    """
    body, per_prompt = read_prompts(decode_json(data), chat, model)
    per_choice = []
    for request in per_prompt:
        checked = replace(request, prompt=model.encoder.encode(request), streams=body.stream)
        per_choice += [_seed_choice(checked, number) for number in range(body.n)]
    _check_prompt_logprobs(per_choice, body)
    prompts = body.prompt if isinstance(body, CompletionBody) and body.echo else []
    return ParsedRequest(
        chat=chat,
        requests=per_choice,
        n=body.n,
        streams=body.stream,
        include_usage=body.stream_options.include_usage,
        continuous_usage=body.stream_options.continuous_usage_stats,
        return_token_ids=body.return_token_ids,
        prompt_logprobs=body.prompt_logprobs,
        echoes=[text_of(prompt, model) for prompt in prompts],
    )


def read_prompts(
    fields: Json, chat: bool, model: ServedModel, any_length: bool = False
) -> tuple[ChatBody | CompletionBody, list[Request]]:
    """A checked body, and a request for each of its prompts, which may yet prove too long.

    For `any_length`, see `Framing.encode`.
    """
    body: ChatBody | CompletionBody
    body = read_body(ChatBody, fields, model) if chat else read_body(CompletionBody, fields, model)
    values = _engine_parameters(fields, body, model)
    params = make_params(values)
    refuse_other_fields(fields, type(body).model_fields.keys() | ENGINE_PARAMETERS)
    if isinstance(body, ChatBody):
        values["chat_template_kwargs"] = body.template_variables(params.chat_template_kwargs)
        return body, [chat_request(body.messages, body, values, model, any_length)]
    return body, [
        _completion_request(prompt, body, params, model, any_length) for prompt in body.prompt
    ]


def read_body(kind: type[M], fields: Json, model: ServedModel) -> M:
    """The fields as a body of this kind, unless they are for another model."""
    if isinstance(name := fields.get("model"), str):
        model.check_name(name)
    try:
        return parse(kind, fields)
    except InvalidField as error:
        raise error.as_api_error() from None


def text_of(prompt: str | list[int], model: ServedModel) -> str:
    """A prompt as text, in which token ids keep their special tokens."""
    if isinstance(prompt, str):
        return prompt
    # The batch call releases the GIL, so a long prompt does not stall other requests.
    return model.tokenizer.decode_batch([prompt], skip_special_tokens=False)[0]


def decode_json(data: bytes | bytearray) -> Json:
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


def _engine_parameters(fields: Json, body: ChatBody | CompletionBody, model: ServedModel) -> Json:
    """The values for `Params`, not yet checked."""
    # The trace is what counts the drafts behind a rejected one.
    values: Json = {"temperature": _TEMPERATURE, "trace": True}
    values |= {key: fields[key] for key in ENGINE_PARAMETERS & fields.keys()}
    values |= body.output_form()
    if values.get("stop") == "":
        del values["stop"]
    if isinstance(body, ChatBody):
        limits = {body.max_tokens, body.max_completion_tokens}
        given = [limit for limit in limits if limit is not None]
        values["max_tokens"] = min(given, default=model.max_seq_len)
        values["logprobs"] = body.top_logprobs if body.logprobs else None
    else:
        values.setdefault("max_tokens", _COMPLETION_MAX_TOKENS)
        values |= {"raw": True, "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            values["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    return values


def _completion_request(
    prompt: str | list[int],
    body: CompletionBody,
    params: Params,
    model: ServedModel,
    any_length: bool,
) -> Request:
    if isinstance(prompt, str) and not body.add_special_tokens:
        prompt = model.encoder.framing.guard.tokenize(prompt, any_length)
    # A grammar lets the model think first, and the thought must stay out of what it constrains.
    return Request(
        prompt, params, kept_tokens=model.thought_delimiters if params.constrains else ()
    )


def _check_prompt_logprobs(requests: list[Request], body: Body) -> None:
    """Refuse a response that would be too large to hold, since a short body can ask for one."""
    count = sum(
        len(request.prompt) * (1 + request.params.prompt_logprobs)
        for request in requests
        if request.params.prompt_logprobs is not None
    )
    if count > MAX_PROMPT_LOGPROBS:
        raise invalid(
            "echo" if body.prompt_logprobs is None else "prompt_logprobs",
            f"asks for {count:,} log-probabilities, and the limit is {MAX_PROMPT_LOGPROBS:,}; "
            "send fewer prompts at once, or ask for fewer top tokens",
        )


def _seed_choice(request: Request, number: int) -> Request:
    """The request for a prompt's choice `number`. All but the first get a hash of the seed.

    Counting up would share choices between seeds 1 and 2.
    """
    if not number or request.params.seed is None:
        return request
    digest = hashlib.sha256(f"{request.params.seed}/{number}".encode()).digest()
    seed = int.from_bytes(digest[:8]) >> (64 - _SEED_BITS)
    return replace(request, params=request.params.model_copy(update={"seed": seed}))

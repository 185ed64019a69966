"""OpenAI's bodies for /v1/chat/completions and /v1/completions, as pydantic models.

A field of a body is one of these, and any other is refused:

- declared below;
- an engine parameter, such as `temperature`, `top_p`, `seed` or `stop`. `config.request.Params`
  declares and checks those, so a new one needs no change here;
- harmless: it has no effect;
- not implemented, but with a value that asks for nothing.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dist_specdec.config.request import Params
from dist_specdec.server.errors import unsupported
from dist_specdec.server.messages import Message, parse_messages
from dist_specdec.server.options import MAX_N, MAX_PROMPTS, MAX_TOP_LOGPROBS
from dist_specdec.server.tools import ToolFields
from dist_specdec.server.validation import (
    LONGEST_KEY,
    ApiObject,
    InvalidField,
    Json,
    UnsupportedField,
    parse,
)

# OpenAI's `logprobs` is not the engine's, and the server decides `raw` and `trace`.
ENGINE_PARAMETERS = Params.model_fields.keys() - {"logprobs", "raw", "trace"}
_HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# The values that ask for nothing, and what to say of any other.
_NOT_IMPLEMENTED: dict[str, tuple[list[Any], str]] = {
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

_TokenLimit = Annotated[StrictInt, Field(ge=1)]
_TopLogprobs = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(ApiObject):
    """A body's `stream_options`. An unknown option is refused only if it is turned on."""

    include_usage: StrictBool = False
    include_obfuscation: Any = None  # has no effect

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        for key, value in fields.items():
            if value and key not in cls.model_fields:
                raise UnsupportedField("this server has no such option", key[:LONGEST_KEY])


class JsonSchema(ApiObject):
    """A `response_format.json_schema`. Its `name`, `description` and `strict` have no effect."""

    definition: Json = Field(alias="schema")  # pydantic's models have a `schema` of their own


class ResponseFormat(ApiObject):
    """A body's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        if fields.keys() - cls.model_fields.keys():
            raise InvalidField("has an unknown key")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidField("has a type that does not go with its json_schema")
        return self

    def output_schema(self) -> Json | None:
        """The JSON schema that the output must fit, or None for free text."""
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(ApiObject):
    """The fields that both routes have. `parsing` turns a body into the engine's requests."""

    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] = 1
    stream: StrictBool = False
    return_token_ids: StrictBool = False  # an extension
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: Any = None  # an engine parameter, which is declared only for the check below

    @field_validator("response_format", mode="plain")
    @classmethod
    def _parse_format(cls, given: Any) -> ResponseFormat:
        """Any fault in it is reported for the field as a whole."""
        try:
            return parse(ResponseFormat, given)
        except InvalidField:
            raise InvalidField("must be text, json_object, or json_schema with a schema") from None

    @field_validator("json_schema")
    @classmethod
    def _refuse_two_schemas(cls, schema: Any, info: ValidationInfo) -> Any:
        if "response_format" in info.data and info.data["response_format"].type != "text":
            raise InvalidField("cannot be given with response_format")
        return schema

    @classmethod
    def refuse_other_fields(cls, fields: Json) -> None:
        """Refuse what is unknown or not implemented, since ignoring it could change the answer."""
        for key in sorted(fields.keys() - cls.model_fields.keys() - ENGINE_PARAMETERS - _HARMLESS):
            neutral, why = _NOT_IMPLEMENTED.get(key, ([], "this route has no such field"))
            if fields[key] not in neutral:
                raise unsupported(key[:LONGEST_KEY], why)


class ChatBody(Body, ToolFields):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[Message], PlainValidator(parse_messages)]
    top_logprobs: _TopLogprobs = 0
    logprobs: StrictBool = False
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None

    @field_validator("top_logprobs")
    @classmethod
    def _require_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and (info.context or {}).get("logprobs", False) is False:
            raise InvalidField("needs logprobs to be true")
        return count


class CompletionBody(Body):
    """The body of POST /v1/completions. A single `prompt` becomes a list of one."""

    chat_template_kwargs: Any = None  # an engine parameter, which this route refuses
    logprobs: _TopLogprobs | None = None
    prompt: list[str | list[int]]

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_template_variables(cls, variables: Any) -> Any:
        if variables:
            raise UnsupportedField("a completion uses no template")
        return variables

    @field_validator("prompt", mode="plain")
    @classmethod
    def _parse_prompts(cls, given: Any) -> list[str | list[int]]:
        prompts = [given] if _is_prompt(given) else given
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise InvalidField("must be a string, a list of token ids, or a list of either")
        if len(prompts) > MAX_PROMPTS:
            raise InvalidField(f"holds {len(prompts)} prompts, and the limit is {MAX_PROMPTS}")
        return prompts


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )

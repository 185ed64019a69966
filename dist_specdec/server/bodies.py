"""OpenAI's bodies for /v1/chat/completions and /v1/completions, as pydantic models.

A field of a body is one of these, and any other is refused:

- declared below;
- an engine parameter, such as `temperature`, `top_p`, `seed` or `stop`. `config.request.Params`
  declares and checks those, so a new one needs no change here;
- listed in `other_fields`: harmless, or not implemented but with a value that asks for nothing.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, StrictBool, StrictInt, ValidationInfo, field_validator

from dist_specdec.config.request import Params
from dist_specdec.server.errors import invalid
from dist_specdec.server.messages import Message, parse_messages
from dist_specdec.server.options import MAX_N, MAX_PROMPTS, MAX_TOP_LOGPROBS
from dist_specdec.server.output_forms import OutputFormFields
from dist_specdec.server.tools import ToolFields
from dist_specdec.server.validation import (
    LONGEST_KEY,
    ApiObject,
    InvalidField,
    Json,
    UnsupportedField,
    without_nulls,
)

# OpenAI's `logprobs` is not the engine's, and the server decides `raw` and `trace`.
ENGINE_PARAMETERS = Params.model_fields.keys() - {"logprobs", "raw", "trace"}

_TokenLimit = Annotated[StrictInt, Field(ge=0)]
_TopLogprobs = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(ApiObject):
    """A body's `stream_options`. An unknown option is refused only if it is turned on."""

    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False  # vLLM's
    include_obfuscation: Any = None  # has no effect

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        for key, value in fields.items():
            if value and key not in cls.model_fields:
                raise UnsupportedField("this server has no such option", key[:LONGEST_KEY])


class Body(OutputFormFields):
    """The fields that both routes have. `parsing` turns a body into the engine's requests."""

    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] = 1
    stream: StrictBool = False
    return_token_ids: StrictBool = False  # vLLM's
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Annotated[StrictInt, Field(ge=0)] | None = None  # vLLM's, and the engine's


class ChatBody(Body, ToolFields):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[Message], PlainValidator(parse_messages)]
    top_logprobs: _TopLogprobs = 0
    logprobs: StrictBool = False
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    reasoning_effort: _Effort | None = None
    # vLLM's, for the template
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool | None = None
    documents: list[Any] | None = None

    @field_validator("top_logprobs")
    @classmethod
    def _require_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and (info.context or {}).get("logprobs", False) is False:
            raise InvalidField("needs logprobs to be true")
        return count

    @field_validator("max_tokens", "max_completion_tokens")
    @classmethod
    def _require_an_answer(cls, limit: int, info: ValidationInfo) -> int:
        """Some clients mean "no limit" by 0, and an empty reply would not tell them why."""
        if limit == 0 and info.data.get("prompt_logprobs") is None:
            raise InvalidField("must be at least 1, unless prompt_logprobs is given")
        return limit

    def template_variables(self, given: Json) -> Json:
        """The `given` chat_template_kwargs, with the fields that stand for more of them."""
        if taken := given.keys() & {"messages", "tools"}:
            problem = f"cannot set {min(taken)}; it is a field of its own"
            raise invalid("chat_template_kwargs", problem)
        variables = without_nulls(
            {
                "reasoning_effort": self.reasoning_effort,
                "add_generation_prompt": self.add_generation_prompt,
                "continue_final_message": self.continue_final_message,
                "documents": self.documents,
            }
        )
        for name, value in variables.items():
            if given.get(name, value) != value:
                raise invalid(name, "has another value in chat_template_kwargs")
        if self.reasoning_effort:  # most templates have only this switch
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | given


class CompletionBody(Body):
    """The body of POST /v1/completions. A single `prompt` becomes a list of one."""

    chat_template_kwargs: Any = None  # an engine parameter, which this route refuses
    logprobs: _TopLogprobs | None = None
    echo: StrictBool = False
    add_special_tokens: StrictBool = True  # vLLM's; such as BOS, around a prompt that is text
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
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

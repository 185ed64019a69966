"""OpenAI's tools, and the calls to them in a chat's history, as pydantic models."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    StrictBool,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from dist_specdec.server.options import MAX_TOOLS
from dist_specdec.server.validation import (
    ApiObject,
    InvalidField,
    Json,
    UnsupportedField,
    only,
    parse_list,
    without_nulls,
)

_FUNCTION_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_FunctionType = Annotated[Literal["function"], only("function", why="only functions are")]


class _Function(ApiObject):
    name: str

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not _FUNCTION_NAME.fullmatch(name):
            raise InvalidField("must be 1 to 128 letters, digits, dots, _ or -")
        return name


class FunctionDefinition(_Function):
    """A function that the model may call."""

    strict: Any = False
    description: str | None = None
    parameters: Json | None = None
    _as_sent: Json

    @field_validator("strict")
    @classmethod
    def _refuse_strict(cls, strict: Any) -> bool:
        if strict:
            raise UnsupportedField("arguments are not held to their schema")
        return False

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Self:
        function: Self = validate(given)
        function._as_sent = without_nulls(given)
        return function

    def for_template(self) -> Json:
        """The client's own keys in the client's order, since a template may print them all."""
        return {key: value for key, value in self._as_sent.items() if key != "strict"}


class Tool(ApiObject):
    """An entry of a chat's `tools`."""

    type: _FunctionType = "function"
    function: FunctionDefinition

    def for_template(self) -> Json:
        return {"type": self.type, "function": self.function.for_template()}


class ToolFields(ApiObject):
    """The fields of a chat's body that concern tools."""

    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["auto", "none"],
        only("auto", "none", why="a call cannot be forced; use 'auto' or 'none'"),
    ] = "auto"
    parallel_tool_calls: StrictBool = True

    @field_validator("tools", mode="plain")
    @classmethod
    def _parse_tools(cls, given: Any) -> list[Tool]:
        if not (isinstance(given, list) and len(given) <= MAX_TOOLS):
            raise InvalidField(f"must be a list of at most {MAX_TOOLS} tools")
        return parse_list(Tool, given)


class FunctionCall(_Function):
    """The function that an earlier call named, and its arguments."""

    arguments: Json

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, text: Any) -> Json:
        """Decode the JSON text. A template would print it as it is, not in the model's syntax."""
        try:
            arguments = json.loads(text or "{}") if isinstance(text, str) else None
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise InvalidField("must be a JSON object, as text")
        return arguments


class MessageToolCall(ApiObject):
    """An entry of an assistant message's `tool_calls`."""

    type: _FunctionType = "function"
    function: FunctionCall
    id: str

    def for_template(self) -> Json:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": self.type, "function": function}

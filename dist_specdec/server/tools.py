"""OpenAI's tools, and the calls to them in a chat's history, as pydantic models."""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainValidator,
    StrictBool,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from dist_specdec.server.options import MAX_TOOLS
from dist_specdec.server.tool_formats.interface import FUNCTION_NAME
from dist_specdec.server.validation import (
    ApiObject,
    InvalidField,
    Json,
    only,
    parse,
    parse_list,
    without_nulls,
)

_FunctionType = Annotated[Literal["function"], only("function", why="only functions are")]


class _Function(ApiObject):
    name: str

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(FUNCTION_NAME, name):
            raise InvalidField("must be 1 to 128 letters, digits, dots, _ or -")
        return name


class FunctionDefinition(_Function):
    """A function that the model may call."""

    strict: StrictBool = False
    description: str | None = None
    parameters: Json | None = None
    _as_sent: Json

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


@dataclass(frozen=True)
class ToolChoice:
    """A body's `tool_choice`, in whichever of its forms it came."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the functions that may be called; None is all
    is_named: bool = False  # it asks for exactly one call


class _NamedChoice(ApiObject):
    type: _FunctionType = "function"
    function: _Function


class _AllowedTools(ApiObject):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedChoice], PlainValidator(partial(parse_list, _NamedChoice))]


class ToolFields(ApiObject):
    """The fields of a chat's body that concern tools."""

    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: StrictBool = True

    @field_validator("tools", mode="plain")
    @classmethod
    def _parse_tools(cls, given: Any) -> list[Tool]:
        if not (isinstance(given, list) and len(given) <= MAX_TOOLS):
            raise InvalidField(f"must be a list of at most {MAX_TOOLS} tools")
        return parse_list(Tool, given)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _parse_choice(cls, given: Any, info: ValidationInfo) -> ToolChoice:
        if given in ("auto", "none", "required"):
            choice = ToolChoice(given)
        elif not isinstance(given, dict):
            raise InvalidField("must be auto, none, required, or an object that names functions")
        elif given.get("type") == "allowed_tools":
            allowed = parse(_AllowedTools, given.get("allowed_tools"), "allowed_tools")
            choice = ToolChoice(allowed.mode, tuple(tool.function.name for tool in allowed.tools))
        else:
            name = parse(_NamedChoice, given).function.name
            choice = ToolChoice("required", (name,), is_named=True)
        offered = {tool.function.name for tool in info.data.get("tools", ())}
        if unknown := set(choice.names or ()) - offered:
            raise InvalidField(f"names the function {min(unknown)}, which is not among the tools")
        if choice.names == () or (choice.mode == "required" and not offered):
            raise InvalidField("leaves no tool to call")
        return choice


class FunctionCall(_Function):
    """The function that an earlier call named, and its arguments."""

    arguments: Json

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, text: Any) -> Json:
        """Decode the JSON text. A template would print it as it is, not in the model's syntax.

        A reply may have had a broken object. Agents send that back with an error as its result, so
        that the model can try again.
        """
        try:
            arguments = json.loads(text or "{}") if isinstance(text, str) else None
        except ValueError:
            arguments = {"INVALID_JSON": text} if text.startswith("{") else None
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

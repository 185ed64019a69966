"""OpenAI's chat messages as pydantic models, and the form in which a chat template takes them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from dist_specdec.server.options import MAX_MESSAGES
from dist_specdec.server.tools import MessageToolCall
from dist_specdec.server.validation import (
    LONGEST_KEY,
    ApiObject,
    InvalidField,
    Json,
    UnsupportedField,
    only,
    parse,
    parse_list,
    without_nulls,
)


class ContentPart(ApiObject):
    """An entry of a `content` that is a list. Images, audio and files are refused."""

    type: Annotated[str | None, only("text", why="the model takes only text")] = Field(
        default=None, validate_default=True
    )


class TextPart(ApiObject):
    """A `ContentPart` of the type "text"."""

    text: str


def _is_bare_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _parse_content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidField("must be a string or a list of text parts")
    if all(map(_is_bare_text_part, content)):  # a body has room for 150,000, and pydantic is slow
        return [{"type": "text", "text": part["text"]} for part in content]
    parse_list(ContentPart, content)
    return [{"type": "text", "text": part.text} for part in parse_list(TextPart, content)]


Content = Annotated[str | list[Json], BeforeValidator(_parse_content)]


class _HasRole(ApiObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]


class Message(_HasRole):
    """A system, developer or user message, and the base of the others."""

    content: Content
    name: str | None = None
    cache_control: Any = None  # has no effect, since every prefix is cached

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        if stray := fields.keys() - cls.model_fields.keys():
            why = f"a {fields['role']} message has no such field"
            raise UnsupportedField(why, min(stray)[:LONGEST_KEY])

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return without_nulls({"role": role, "content": self.content, "name": self.name})


class AssistantMessage(Message):
    """An earlier reply of the model."""

    content: Content = ""
    reasoning_content: str | None = None
    reasoning: str | None = None  # other servers' name for it
    tool_calls: list[MessageToolCall] = Field(default_factory=list)
    refusal: str | None = None  # what the model said in place of content
    # Clients and gateways send these back with a reply. They have no effect.
    annotations: Any = None
    parsed: Any = None
    id: Any = None
    provider_specific_fields: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        """A reply's other keys, such as `audio`, may come back too, as long as they are empty."""
        super().check_keys({key: value for key, value in fields.items() if value})

    @field_validator("content", mode="before")
    @classmethod
    def _take_refusals_as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [
            {"type": "text", "text": part.get("refusal")}
            if isinstance(part, dict) and part.get("type") == "refusal"
            else part
            for part in content
        ]

    @field_validator("tool_calls", mode="plain")
    @classmethod
    def _parse_calls(cls, given: Any) -> list[MessageToolCall]:
        return parse_list(MessageToolCall, given)

    def for_template(self) -> Json:
        optional = {
            "content": None if self.content else self.refusal,
            "reasoning_content": self.reasoning_content,
            "reasoning": self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls] or None,
        }
        return super().for_template() | without_nulls(optional)


class ToolMessage(Message):
    """The result of a call. `parse_messages` sets its `name` to that of the function."""

    tool_call_id: str | None = None

    def for_template(self) -> Json:
        return super().for_template() | without_nulls({"tool_call_id": self.tool_call_id})


_MODEL_OF_ROLE: dict[str, type[Message]] = {"assistant": AssistantMessage, "tool": ToolMessage}


def parse_messages(given: Any) -> list[Message]:
    """Validate each message as its role requires, and match tool results with their calls."""
    if not (isinstance(given, list) and 1 <= len(given) <= MAX_MESSAGES):
        raise InvalidField(f"must be a list of 1 to {MAX_MESSAGES} messages")
    messages = []
    call_count = 0
    unanswered: dict[str, str] = {}  # the last assistant message's calls: names by id
    for index, fields in enumerate(given):
        role = parse(_HasRole, fields, index).role
        message = parse(_MODEL_OF_ROLE.get(role, Message), fields, index)
        if isinstance(message, ToolMessage):
            message.name = unanswered.pop(message.tool_call_id or "", None)
            if message.name is None:
                raise InvalidField("must name a call of the message before", index, "tool_call_id")
        elif isinstance(message, AssistantMessage):
            call_count += len(message.tool_calls)
            if call_count > MAX_MESSAGES:
                raise InvalidField(f"has more than {MAX_MESSAGES} tool calls")
            unanswered = {call.id: call.function.name for call in message.tool_calls}
        else:
            unanswered = {}
        messages.append(message)
    return messages

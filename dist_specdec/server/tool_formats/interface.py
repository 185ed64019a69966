"""What the server needs from a model's format of tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dist_specdec.server.validation import Json


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote, as `ReplyParser` reports it."""

    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallSyntax:
    """How `ReplyParser` finds and reads the calls in a model's output."""

    opens: str  # the special token before a call
    closes: str  # the special token after it
    quote: str | None  # a special token on both sides of a string, in which `closes` is only text
    parse: Callable[[str], ToolCall | None]  # the text between them; None if it is malformed

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The special tokens that the engine must keep in the text."""
        return tuple(token for token in (self.opens, self.closes, self.quote) if token)


class ToolFormat(Protocol):
    """A format of tool calls, fitted to one model's template. `ServedModel` holds it."""

    syntax: CallSyntax

    def arrange_history(self, messages: list[Json]) -> list[Json]:
        """The messages, with earlier calls and their results where the template looks for them."""

    def finish_prompt(self, prompt: list[int], variables: Json) -> list[int]:
        """A chat's encoded prompt, with whatever the template left out before the answer."""

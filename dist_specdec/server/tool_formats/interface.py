"""What the server needs from a model's format of tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dist_specdec.server.validation import Json
from dist_specdec.text import lark
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.schemas import Schema

FUNCTION_NAME = "[A-Za-z0-9_.-]{1,128}"  # in a tool, in a call that is read and in one sent back


class ArgumentReader(ABC):
    """Turns one call's arguments into JSON text while they are written. `ReplyParser` feeds it."""

    ended = False  # the arguments are over, for better or worse
    is_whole = False  # they ended by closing their outermost brace

    @abstractmethod
    def read(self, text: str, final: bool) -> tuple[str, str]:
        """The JSON that `text` adds, and the rest of `text`, which is too early or too late."""


class CallSyntax(ABC):
    """How `ReplyParser` finds and reads the calls in a model's output.

    A call is `opens`, a head that names the function, the arguments, some filler and `closes`.
    """

    opens = ""  # a token. A format without one has its calls at the very start of the answer
    closes = ""  # a token
    filler = ""  # the characters, besides white space, that may follow the arguments
    # Whether the model keeps those tokens for calls. If not, its thoughts may also mention them.
    is_reserved = False

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The tokens that the engine must keep in the text."""
        return tuple(token for token in (self.opens, self.closes) if token)

    @abstractmethod
    def match_head(self, text: str) -> re.Match[str] | None:
        """The head with which `text` begins, up to the arguments' brace. It has a group `name`."""

    @abstractmethod
    def may_be_call(self, text: str) -> bool:
        """Whether `text`, which follows `opens` and has no head, could yet turn out a call."""

    @abstractmethod
    def argument_reader(self) -> ArgumentReader:
        """A reader for the next call."""

    def parse_whole(self, text: str) -> tuple[str, str] | None:
        """The name and the JSON arguments of a call that ended without having had a usual head."""
        return None


@dataclass(frozen=True)
class CallRules:
    """What a request asks of its calls. A `ToolFormat` writes the grammar for it."""

    functions: Mapping[str, Schema]  # the schema of the arguments, by the name of the function
    many: bool  # whether one call may follow another
    answer: Schema | None = None  # of the JSON that may stand in place of calls
    allows_text: bool = False  # whether any text may


class ToolFormat(ABC):
    """A format of tool calls, fitted to one model's template. `ServedModel` holds it."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.tokenizer = encoder.tokenizer
        self.template = encoder.template

    @abstractmethod
    def syntax(self, names: Collection[str]) -> CallSyntax:
        """How to read the output of a request that offers the functions with these `names`."""

    @abstractmethod
    def grammar(self, rules: lark.Rules, wanted: CallRules) -> str:
        """The expression for the output, less any thought, and any text before `opens`."""

    def token(self, name: str) -> str:
        """The expression for one of the tokens by which the format was detected."""
        number = self.tokenizer.token_to_id(name)
        assert number is not None
        return lark.token(number)

    def declare(self, tools: list[Json]) -> Json:
        """The template variables that offer `tools`."""
        return {"tools": tools}

    def arrange_history(self, messages: list[Json]) -> list[Json]:
        """The messages, with earlier calls and their results where the template looks for them."""
        return messages

    def finish_prompt(self, prompt: list[int], variables: Json) -> list[int]:
        """A chat's encoded prompt, with whatever the template left out before the answer."""
        return prompt

"""Splitting a model's text into thought, content and tool calls, however it is cut."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from dist_specdec.server.tool_formats.interface import CallSyntax, ToolCall
from dist_specdec.text.thoughts import THOUGHT_SYNTAXES


class _State(Enum):
    CONTENT = auto()
    THOUGHT = auto()
    CALL = auto()
    STRING = auto()  # inside a call


@dataclass
class Reply:
    """What one piece of text adds to each part of a choice's message."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A streaming parser of one choice's text: a state machine that delimiters move. For `Answer`.

    Joined, the replies from `feed` do not depend on where the text was cut. A call comes whole,
    once it is closed; one that is malformed or cut short comes as content, so that nothing is lost.

    `delimiters` are the special tokens that the text keeps, and `prompt_end` may have opened a
    thought. Once content that `follows_schema` has begun, what looks like a delimiter is part of a
    JSON string.
    """

    def __init__(
        self,
        delimiters: Collection[str],
        call_syntax: CallSyntax | None = None,
        prompt_end: str = "",
        follows_schema: bool = False,
    ) -> None:
        self._call_syntax = call_syntax
        self._follows_schema = follows_schema
        self._state = _State.CONTENT
        self._held = ""  # text that could be the start of a delimiter
        self._call_text = ""  # of the call that is open
        # For each state, where each delimiter leads. One that is out of place is dropped.
        self._transitions: dict[_State, dict[str, _State]] = {
            state: dict.fromkeys(delimiters, state) for state in (_State.CONTENT, _State.THOUGHT)
        }
        for opens, label, closes in THOUGHT_SYNTAXES:
            if opens in delimiters:
                openings = (opens, opens + label)
                closings = (closes, "\n" + closes)
                self._transitions[_State.CONTENT] |= dict.fromkeys(openings, _State.THOUGHT)
                self._transitions[_State.THOUGHT] |= dict.fromkeys(closings, _State.CONTENT)
                if prompt_end.endswith(openings):
                    self._state = _State.THOUGHT
        if call_syntax and set(call_syntax.delimiters) <= set(delimiters):
            self._transitions[_State.CONTENT][call_syntax.opens] = _State.CALL
            self._transitions[_State.CALL] = {call_syntax.closes: _State.CONTENT}
            if call_syntax.quote:
                self._transitions[_State.CALL][call_syntax.quote] = _State.STRING
                self._transitions[_State.STRING] = {call_syntax.quote: _State.CALL}

    def feed(self, text: str, final: bool = False) -> Reply:
        """Parse the next piece of text. The `final` one also releases whatever was held back."""
        reply = Reply()
        text = self._held + text
        while True:
            at, delimiter = self._next_delimiter(text, final)
            if self._follows_schema and at and self._state == _State.CONTENT:
                self._transitions[_State.CONTENT] = {}
                at = len(text)
                delimiter = ""
            self._add(reply, text[:at])
            text = text[at + len(delimiter) :]
            if not delimiter:
                break
            previous = self._state
            self._state = self._transitions[previous][delimiter]
            if _State.STRING in (previous, self._state):
                self._call_text += delimiter
            elif previous == _State.CALL:
                self._end_call(reply, delimiter)
        self._held = text
        if final and self._state in (_State.CALL, _State.STRING):
            self._end_call(reply, "")
        return reply

    def _next_delimiter(self, text: str, final: bool) -> tuple[int, str]:
        """The first delimiter's index and itself; or how much of the text is settled, and "".

        Of two that start together the longer counts, so the text waits while it could still grow
        into one.
        """
        delimiters = self._transitions[self._state]
        found = [(at, delimiter) for delimiter in delimiters if (at := text.find(delimiter)) >= 0]
        at, first = min(found, key=lambda hit: (hit[0], -len(hit[1])), default=(len(text), ""))
        longest = 0 if final else max(map(len, delimiters), default=0)
        for start in range(max(0, len(text) - longest + 1), min(at + 1, len(text))):
            tail = text[start:]
            if any(delimiter.startswith(tail) and delimiter != tail for delimiter in delimiters):
                return start, ""
        return at, first

    def _add(self, reply: Reply, text: str) -> None:
        if self._state == _State.CONTENT:
            reply.content += text
        elif self._state == _State.THOUGHT:
            reply.reasoning += text
        else:
            self._call_text += text

    def _end_call(self, reply: Reply, closing: str) -> None:
        assert self._call_syntax
        if call := self._call_syntax.parse(self._call_text):
            reply.calls.append(call)
        else:
            reply.content += self._call_syntax.opens + self._call_text + closing
        self._call_text = ""

"""Splitting a model's text into thought, content and tool calls, however it is cut."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from dist_specdec.server.calls import CALL_CLOSE, CALL_MARKS, CALL_OPEN, QUOTE, Call, parse_call

# The token that opens a thought, the label that follows it, and the token that closes it.
THOUGHTS = [("<|channel>", "thought\n", "<channel|>"), ("<think>", "\n", "</think>")]


class _In(Enum):
    CONTENT = auto()
    THOUGHT = auto()
    CALL = auto()
    STRING = auto()  # of a call


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Joined, the replies from `feed` do not depend on where the text was cut.

    `marks` are the special tokens that the text keeps. A call comes whole, once it is closed; one
    that is malformed or cut short comes as content, so that nothing is lost. Content that is
    `literal` follows a schema: once it has begun, what looks like a mark is part of a string.
    """

    def __init__(self, marks: Collection[str], prompt_end: str = "", literal: bool = False) -> None:
        self._moves: dict[_In, dict[str, _In]] = {place: {} for place in _In}
        self._place, self._literal = _In.CONTENT, literal
        self._held = self._call = ""
        for place in (_In.CONTENT, _In.THOUGHT):  # a mark that is out of place is dropped
            self._moves[place] = dict.fromkeys(marks, place)
        for opens, label, closes in THOUGHTS:
            if opens in marks:
                self._moves[_In.CONTENT] |= {opens: _In.THOUGHT, opens + label: _In.THOUGHT}
                self._moves[_In.THOUGHT] |= {closes: _In.CONTENT, "\n" + closes: _In.CONTENT}
                if prompt_end.endswith((opens, opens + label)):
                    self._place = _In.THOUGHT
        if set(CALL_MARKS) <= set(marks):
            self._moves[_In.CONTENT][CALL_OPEN] = _In.CALL
            self._moves[_In.CALL] = {CALL_CLOSE: _In.CONTENT, QUOTE: _In.STRING}
            self._moves[_In.STRING] = {QUOTE: _In.CALL}

    def feed(self, text: str, final: bool = False) -> Reply:
        reply, text = Reply(), self._held + text
        while True:
            at, mark = self._next_mark(text, final)
            if self._literal and at and self._place == _In.CONTENT:
                self._moves[_In.CONTENT], at, mark = {}, len(text), ""
            self._add(reply, text[:at])
            text = text[at + len(mark) :]
            if not mark:
                break
            before, self._place = self._place, self._moves[self._place][mark]
            if _In.STRING in (before, self._place):
                self._call += mark
            elif before == _In.CALL:
                self._end_call(reply, mark)
        self._held = text
        if final and self._place in (_In.CALL, _In.STRING):
            self._end_call(reply, "")
        return reply

    def _next_mark(self, text: str, final: bool) -> tuple[int, str]:
        """The first mark and its place, or with no mark, how much of the text is settled."""
        marks = self._moves[self._place]
        found = [(at, mark) for mark in marks if (at := text.find(mark)) >= 0]
        at, mark = min(found, key=lambda each: (each[0], -len(each[1])), default=(len(text), ""))
        longest = 0 if final else max(map(len, marks), default=0)
        for start in range(max(0, len(text) - longest + 1), min(at + 1, len(text))):
            tail = text[start:]
            if any(each.startswith(tail) and each != tail for each in marks):
                return start, ""
        return at, mark

    def _add(self, reply: Reply, text: str) -> None:
        if self._place == _In.CONTENT:
            reply.content += text
        elif self._place == _In.THOUGHT:
            reply.reasoning += text
        else:
            self._call += text

    def _end_call(self, reply: Reply, closing: str) -> None:
        text, self._call = self._call, ""
        if call := parse_call(text):
            reply.calls.append(call)
        else:
            reply.content += CALL_OPEN + text + closing

"""Splitting a model's text into thought, content and tool calls, however it is cut."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from dist_specdec.server.tool_formats.interface import ArgumentReader, CallSyntax
from dist_specdec.text.thoughts import THOUGHT_SYNTAXES


class _State(Enum):
    CONTENT = auto()
    THOUGHT = auto()
    HEAD = auto()  # what may be a call, up to its arguments
    ARGUMENTS = auto()
    ENDING = auto()  # between the arguments and the call's closing token


@dataclass
class CallPiece:
    """What one piece of text adds to a call. Only a call's first piece has its name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass
class Reply:
    """What one piece of text adds to each part of a choice's message."""

    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """A streaming parser of one choice's text: a state machine that delimiters move. For `Answer`.

    Joined, the replies from `feed` do not depend on where the text was cut. A call counts from the
    moment that its function is named, and its arguments follow as they are written. What began
    like a call and names no function stays text, so that nothing is lost.

    `delimiters` are the special tokens that the text keeps, and `prompt_end` may have opened a
    thought. Once content that `follows_schema` has begun, what looks like a delimiter is part of
    it. If a grammar `enforces_calls`, it leaves a thought's mention of one alone, and so does this.
    """

    def __init__(
        self,
        delimiters: Collection[str],
        call_syntax: CallSyntax | None = None,
        prompt_end: str = "",
        follows_schema: bool = False,
        enforces_calls: bool = False,
    ) -> None:
        self.call_count = 0
        self.has_broken_call = False  # the arguments of one were cut short or left open
        self._syntax = call_syntax
        self._follows_schema = follows_schema
        self._state = _State.CONTENT
        self._before_head = _State.CONTENT  # where text that is no call after all belongs
        self._arguments: ArgumentReader | None = None
        self._unread = ""  # text whose meaning depends on what follows
        self._blank = ""  # white space that is content only if no call is beside it
        self._has_content = False
        self._is_cut = False
        self._may_be_bare_call = bool(call_syntax and not call_syntax.opens)
        self._thought_end = ""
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
                self._thought_end = closes
                if prompt_end.endswith(openings):
                    self._state = _State.THOUGHT
        if call_syntax and call_syntax.opens:
            if not call_syntax.is_reserved:
                self._keep_as_text(_State.THOUGHT, call_syntax.delimiters)
            self._transitions[_State.CONTENT][call_syntax.opens] = _State.HEAD
            if call_syntax.is_reserved or not enforces_calls:
                self._transitions[_State.THOUGHT][call_syntax.opens] = _State.HEAD

    def feed(self, text: str, final: bool = False, is_cut: bool = False) -> Reply:
        """Parse the next piece of text. The `final` one also releases whatever was held back.

        It `is_cut` if a limit or a stop string ended the output, and not the model.
        """
        reply = Reply()
        self._is_cut = is_cut
        self._unread += text
        readers = {
            _State.CONTENT: self._read_prose,
            _State.THOUGHT: self._read_prose,
            _State.HEAD: self._read_head,
            _State.ARGUMENTS: self._read_arguments,
            _State.ENDING: self._read_ending,
        }
        while readers[self._state](reply, final):  # each says whether more can be read now
            pass
        if final and not self.call_count:
            reply.content += self._blank
        return reply

    def _read_prose(self, reply: Reply, final: bool) -> bool:
        """Read content or a thought, up to the next delimiter."""
        state = self._state
        if state == _State.CONTENT and self._may_be_bare_call:
            self._may_be_bare_call = False
            self._before_head = state
            self._state = _State.HEAD
            return True
        at, delimiter = self._next_delimiter(final)
        self._add(reply, state, self._unread[:at])
        self._unread = self._unread[at:]
        if self._follows_schema and self._has_content and self._transitions[_State.CONTENT]:
            self._transitions[_State.CONTENT] = {}
            return True
        if not delimiter:
            return False
        self._unread = self._unread.removeprefix(delimiter)
        self._before_head = state
        self._state = self._transitions[state][delimiter]
        if self._syntax and not self._syntax.opens and not self._has_content:
            self._may_be_bare_call = True
        return True

    def _read_head(self, reply: Reply, final: bool) -> bool:
        """Find out whether a call follows its opening token, and which."""
        syntax = self._syntax
        assert syntax
        text = self._unread
        if self._before_head == _State.THOUGHT and not syntax.is_reserved:
            # A thought may draft a call. That counts only if the model ends its output with it.
            if self._thought_end in text or not syntax.may_be_call(text):
                return self._take_head_as_text(reply, syntax)
            if not final:
                return False
            gaps = [gap.strip() for gap in text.split(syntax.closes)[1:]]
            if self._is_cut or any(gap and not gap.startswith(syntax.opens) for gap in gaps):
                return self._take_head_as_text(reply, syntax)
        body, closed, rest = text.partition(syntax.closes) if syntax.closes else (text, "", "")
        if head := syntax.match_head(body):
            self._begin_call(reply, head["name"], "")
            self._arguments = syntax.argument_reader()
            self._unread = text[head.end() :]
            self._state = _State.ARGUMENTS
            return True
        if not syntax.may_be_call(body):
            return self._take_head_as_text(reply, syntax)
        if not (closed or final):
            return False
        if not (call := syntax.parse_whole(body)):
            return self._take_head_as_text(reply, syntax)
        self._begin_call(reply, *call)
        self._unread = rest
        self._state = _State.CONTENT
        return True

    def _read_arguments(self, reply: Reply, final: bool) -> bool:
        reader = self._arguments
        assert reader
        arguments, self._unread = reader.read(self._unread, final)
        if arguments and not reply.calls:
            reply.calls.append(CallPiece(self.call_count - 1))
        if arguments:
            reply.calls[-1].arguments += arguments
        if not (reader.ended or final):
            return False
        self.has_broken_call |= not reader.is_whole
        self._state = _State.ENDING
        return True

    def _read_ending(self, reply: Reply, final: bool) -> bool:
        """Skip what is left of a call after its arguments."""
        syntax = self._syntax
        assert syntax
        text = self._unread = re.sub(rf"^[\s{re.escape(syntax.filler)}]+", "", self._unread)
        is_undecided = not text or (syntax.closes.startswith(text) and text != syntax.closes)
        if is_undecided and not final:
            return False
        self._unread = text.removeprefix(syntax.closes)
        self._state = _State.CONTENT
        self._may_be_bare_call = not syntax.opens
        return True

    def _begin_call(self, reply: Reply, name: str, arguments: str) -> None:
        reply.calls.append(CallPiece(self.call_count, name, arguments))
        self.call_count += 1
        self._blank = ""

    def _take_head_as_text(self, reply: Reply, syntax: CallSyntax) -> bool:
        """Go back to the content or the thought, and show the would-be call there in full."""
        self._state = self._before_head
        self._add(reply, self._state, syntax.opens)
        self._keep_as_text(self._state, set(syntax.delimiters) - {syntax.opens})
        return True

    def _keep_as_text(self, state: _State, delimiters: Collection[str]) -> None:
        for delimiter in delimiters:
            self._transitions[state].pop(delimiter, None)

    def _next_delimiter(self, final: bool) -> tuple[int, str]:
        """The first delimiter's index and itself; or how much of the text is settled, and "".

        Of two that start together the longer counts, so the text waits while it could still grow
        into one.
        """
        text = self._unread
        delimiters = self._transitions[self._state]
        found = [(at, delimiter) for delimiter in delimiters if (at := text.find(delimiter)) >= 0]
        at, first = min(found, key=lambda hit: (hit[0], -len(hit[1])), default=(len(text), ""))
        longest = 0 if final else max(map(len, delimiters), default=0)
        for start in range(max(0, len(text) - longest + 1), min(at + 1, len(text))):
            tail = text[start:]
            if any(delimiter.startswith(tail) and delimiter != tail for delimiter in delimiters):
                return start, ""
        return at, first

    def _add(self, reply: Reply, state: _State, text: str) -> None:
        if state == _State.THOUGHT:
            reply.reasoning += text
            return
        if self._syntax:
            text = self._blank + text
            self._blank = text[len(text.rstrip()) :]
            text = text.rstrip()
            if not self._has_content and (self.call_count or self._follows_schema):
                text = text.lstrip()
        reply.content += text
        self._has_content |= bool(text)

"""The tool calls of Llama 3.1 to 3.3: an answer that is `{"name": "f", "parameters": {}}`."""

import re
from collections.abc import Collection
from typing import Self

from dist_specdec.server.tool_formats import json_calls, probe
from dist_specdec.server.tool_formats.interface import CallRules, CallSyntax, ToolFormat
from dist_specdec.server.validation import Json
from dist_specdec.text import lark
from dist_specdec.text.prompts import PromptEncoder

_PYTHON_TAG = "<|python_tag|>"  # a special token that may come before a call, and leaves no text
_WHITE_SPACE = re.compile(r"\s+", re.ASCII)
_TEXT = r"\s*[^\s{](?s:.*)"  # an answer that no parser could take for a call


class Llama3Syntax(CallSyntax):
    """The `CallSyntax` of Llama 3. Only the name of a function tells a call from other JSON."""

    filler = "};"

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._heads = [  # without white space
            f'{{{kind}"name":"{name}","{key}":'
            for name in names
            for kind in ("", '"type":"function",')
            for key in ("parameters", "arguments")
        ]

    def match_head(self, text: str) -> re.Match[str] | None:
        head = json_calls.HEAD.match(text)
        return head if head and head["name"] in self._names else None

    def may_be_call(self, text: str) -> bool:
        begun = _WHITE_SPACE.sub("", text)
        return any(head.startswith(begun) for head in self._heads)

    def argument_reader(self) -> json_calls.JsonArguments:
        return json_calls.JsonArguments(closes="")


class Llama3Tools(ToolFormat):
    """The `ToolFormat` of Llama 3, whose template takes one call a message."""

    @classmethod
    def detect(cls, encoder: PromptEncoder) -> Self | None:
        """This format, if the template shows such a call right after the header of a turn."""
        candidate = cls(encoder)
        text = probe.render_probe(candidate).replace(_PYTHON_TAG, "")
        call = f'<|end_header_id|>\n\n{{"name": "{probe.CALLED}", "parameters": '
        return candidate if call in text and probe.RESULT in text else None

    def syntax(self, names: Collection[str]) -> CallSyntax:
        return Llama3Syntax(names)

    def grammar(self, rules: lark.Rules, wanted: CallRules) -> str:
        """One call at most, since the model was trained on no more."""
        call = json_calls.call_expression(rules, wanted, "parameters")
        if (tag := self.tokenizer.token_to_id(_PYTHON_TAG)) is not None:
            call = f"{lark.token(tag)}? {call}"
        answers = [call]
        if wanted.answer is not None:
            answers.append(rules.rule(lark.json_value(wanted.answer)))
        if wanted.allows_text:
            answers.append(lark.regex(_TEXT))
        return lark.one_of(answers)

    def arrange_history(self, messages: list[Json]) -> list[Json]:
        """Give each call a message of its own, followed by its result."""
        arranged: list[Json] = []
        for message in messages:
            if "tool_calls" in message:
                first, *others = message["tool_calls"]
                arranged.append(message | {"tool_calls": [first]})
                textless = {"role": message["role"], "content": ""}
                arranged += [textless | {"tool_calls": [call]} for call in others]
            elif message["role"] == "tool":
                arranged.insert(_index_of_call(arranged, message["tool_call_id"]) + 1, message)
            else:
                arranged.append(message)
        return arranged


def _index_of_call(messages: list[Json], call_id: str) -> int:
    """Where the latest call with this id is. `parse_messages` has checked that there is one."""
    return next(
        index
        for index in reversed(range(len(messages)))
        if any(call["id"] == call_id for call in messages[index].get("tool_calls", ()))
    )

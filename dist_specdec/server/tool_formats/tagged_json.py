"""The tool calls of Qwen and SmolLM3: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

import itertools
import json
import re
from collections.abc import Collection
from typing import Self

from dist_specdec.server.tool_formats import json_calls, probe
from dist_specdec.server.tool_formats.interface import (
    FUNCTION_NAME,
    CallRules,
    CallSyntax,
    ToolFormat,
)
from dist_specdec.server.validation import Json
from dist_specdec.text import lark
from dist_specdec.text.content_parts import joined
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.tokenizer import has_added_tokens

_OPENS = "<tool_call>"
_CLOSES = "</tool_call>"
_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TOOLS_VARIABLES = ("tools", "xml_tools")  # some of SmolLM3's templates read only the second
# A call as a template shows it, or as it explains it to the model.
_SHOWN_CALL = re.compile(r'<tool_call>\s*\{"name": (?P<name>[^,]+), "arguments": ')


class TaggedJsonSyntax(CallSyntax):
    """The `CallSyntax` of JSON in tags. Prompts quote the tags, and so thoughts do too."""

    opens = _OPENS
    closes = _CLOSES
    filler = "}"

    def match_head(self, text: str) -> re.Match[str] | None:
        return json_calls.HEAD.match(text)

    def may_be_call(self, text: str) -> bool:
        return text.lstrip()[:1] in ("", "{")

    def argument_reader(self) -> json_calls.JsonArguments:
        return json_calls.JsonArguments(_CLOSES)

    def parse_whole(self, text: str) -> tuple[str, str] | None:
        """Read a call whose name comes last, or whose arguments are missing or are JSON text."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            name = call.get("name")
            is_name = isinstance(name, str) and re.fullmatch(FUNCTION_NAME, name)
            if is_name and isinstance(arguments, dict):
                return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            pass
        return None


class TaggedJsonTools(ToolFormat):
    """The `ToolFormat` of Qwen 2.5, Qwen3 and SmolLM3.

    SmolLM3's template drops earlier calls and leaves results bare, so it needs `writes_history`.
    """

    def __init__(self, encoder: PromptEncoder, variable: str, writes_history: bool) -> None:
        super().__init__(encoder)
        self._variable = variable
        self._writes_history = writes_history

    @classmethod
    def detect(cls, encoder: PromptEncoder) -> Self | None:
        """This format, if the tags are tokens and the template shows or explains such calls."""
        if not has_added_tokens(encoder.tokenizer, (_OPENS, _CLOSES)):
            return None
        for variable in _TOOLS_VARIABLES:
            candidate = cls(encoder, variable, writes_history=False)
            text = probe.render_probe(candidate)
            shown = [call["name"] for call in _SHOWN_CALL.finditer(text)]
            if shown and probe.RESULT in text:
                if json.dumps(probe.CALLED) in shown:
                    return candidate
                if probe.CALLED not in text:
                    return cls(encoder, variable, writes_history=True)
        return None

    def syntax(self, names: Collection[str]) -> CallSyntax:
        return TaggedJsonSyntax()

    def grammar(self, rules: lark.Rules, wanted: CallRules) -> str:
        opens, closes = map(self.token, (_OPENS, _CLOSES))
        newline = lark.literal("\n") + "?"
        body = json_calls.call_expression(rules, wanted, "arguments")
        call = f"{opens} {newline} {body} {newline} {closes}"
        answers = [f"({call} {newline})+" if wanted.many else call]
        if wanted.answer is not None:
            answers.append(rules.rule(lark.json_value(wanted.answer)))
        return f"{newline} {newline} {lark.one_of(answers)}"  # a blank line follows a thought

    def declare(self, tools: list[Json]) -> Json:
        return {"tools": tools, self._variable: tools}

    def arrange_history(self, messages: list[Json]) -> list[Json]:
        """Write calls and results into the messages' text, as Qwen's template lays them out."""
        if not self._writes_history:
            return messages
        arranged = []
        for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
            if are_results:
                texts = [_tagged(joined(result["content"]), *_RESULT_TAGS) for result in run]
                arranged.append({"role": "tool", "content": "\n".join(texts)})
            else:
                arranged += map(_with_calls_as_text, run)
        return arranged


def _with_calls_as_text(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    texts = [joined(message["content"]), *(_tagged(call, _OPENS, _CLOSES) for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def _tagged(text: str, opens: str, closes: str) -> str:
    return f"{opens}\n{text}\n{closes}"

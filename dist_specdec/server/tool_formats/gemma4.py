"""Gemma 4's tool calls: `<|tool_call>call:NAME{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

import json
import re

from dist_specdec.errors import RequestError
from dist_specdec.server.tool_formats.interface import CallSyntax, ToolCall
from dist_specdec.server.validation import Json
from dist_specdec.text.content_parts import joined
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.tokenizer import has_added_tokens

_CALL_OPEN = "<|tool_call>"
_CALL_CLOSE = "<tool_call|>"
_QUOTE = '<|"|>'
_TURN_END = "<turn|>"

_CALL = re.compile(r"\s*call:(?P<name>[^\s{]+)\s*(?P<arguments>\{.*)", re.DOTALL)
# A piece of the arguments: a string in Gemma's quotes, what is JSON already, or a bare word.
_LEXEME = re.compile(
    r"""<\|"\|>(?P<string>.*?)<\|"\|>
    | (?P<json>"(?:\\.|[^"\\])*" | [\s{}\[\],:]+)
    | (?P<bare>[^{}\[\],:]+)(?P<colon>:)?""",
    re.DOTALL | re.VERBOSE,
)
# The template prints a null argument as Python does, and a model copies what it has seen.
_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}

# A chat with one call, to try a template on, and what it must then print.
_PROBE_TOOL = {"name": "probe_declared", "description": "", "parameters": {}}
_PROBE_CALL = {"id": "a", "type": "function", "function": {"name": "probe_called", "arguments": {}}}
_PROBE_QUESTION = {"role": "user", "content": "?"}
_PROBE_CHAT: list[Json] = [
    _PROBE_QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "a", "name": "probe_called"},
]
_PROBE_EXPECTED = ("probe_declared", f"{_CALL_OPEN}call:probe_called", "response:probe_called")


def _parse_call(text: str) -> ToolCall | None:
    """The call between the delimiters, or None unless it is whole and well-formed."""
    if not (call := _CALL.fullmatch(text)):
        return None
    try:
        arguments = json.loads(_LEXEME.sub(_as_json, call["arguments"]), strict=False)
        return ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        return None


def _as_json(lexeme: re.Match[str]) -> str:
    if lexeme["string"] is not None:
        return json.dumps(lexeme["string"])
    if lexeme["json"]:
        return lexeme["json"]
    bare = lexeme["bare"].strip()
    if _QUOTE in bare:
        raise ValueError("a string is not closed")
    return json.dumps(bare) + ":" if lexeme["colon"] else _PYTHON_CONSTANTS.get(bare, bare)


SYNTAX = CallSyntax(opens=_CALL_OPEN, closes=_CALL_CLOSE, quote=_QUOTE, parse=_parse_call)


class Gemma4Tools:
    """The `ToolFormat` of Gemma 4.

    Its first template takes results only inside the message that called, and needs `folds_results`.
    """

    syntax = SYNTAX

    def __init__(self, encoder: PromptEncoder, folds_results: bool) -> None:
        self._tokenizer = encoder.tokenizer
        self._template = encoder.template
        self._folds_results = folds_results

    def arrange_history(self, messages: list[Json]) -> list[Json]:
        if not self._folds_results:
            return messages
        folded: list[Json] = []
        for message in messages:
            if message["role"] == "tool":
                result = {"name": message["name"], "response": joined(message["content"])}
                folded[-1].setdefault("tool_responses", []).append(result)
            else:
                folded.append(dict(message))
        return folded

    def finish_prompt(self, prompt: list[int], variables: Json) -> list[int]:
        """Open the model's turn if the prompt ends with a closed one.

        The template leaves the model's turn open after tool results. But if text came with the
        calls, it ends the turn with that text, and opens none for the answer.
        """
        end = self._tokenizer.decode(prompt[-2:], skip_special_tokens=False)  # with a newline
        if not end.rstrip().endswith(_TURN_END):
            return prompt
        render = self._template.render
        unopened = render([_PROBE_QUESTION], variables | {"add_generation_prompt": False})
        opening = render([_PROBE_QUESTION], variables).removeprefix(unopened)
        return [*prompt, *self._tokenizer.encode(opening, add_special_tokens=False).ids]


def detect(encoder: PromptEncoder) -> Gemma4Tools | None:
    """This format, if the tokenizer has its tokens and the template renders its calls.

    A template that knows nothing of tools drops them silently, so it has to be tried.
    """
    if not has_added_tokens(encoder.tokenizer, SYNTAX.delimiters):
        return None
    variables = {"tools": [{"type": "function", "function": _PROBE_TOOL}]}
    for folds_results in (False, True):
        candidate = Gemma4Tools(encoder, folds_results)
        try:
            text = encoder.template.render(candidate.arrange_history(_PROBE_CHAT), variables)
        except RequestError:
            continue
        if all(expected in text for expected in _PROBE_EXPECTED):
            return candidate
    return None

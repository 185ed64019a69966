"""Gemma 4's tool calls: `call:NAME{key:<|"|>text<|"|>,other:[1,true]}`, between two marks."""

import json
import re
from dataclasses import dataclass

CALL_OPEN, CALL_CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
CALL_MARKS = (CALL_OPEN, CALL_CLOSE, QUOTE)

_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
_WORD = re.compile(
    r"""<\|"\|>(?P<text>.*?)<\|"\|>
    | (?P<same>"(?:\\.|[^"\\])*" | [\s{}\[\],:]+)
    | (?P<bare>[^{}\[\],:]+)(?P<colon>:)?""",
    re.DOTALL | re.VERBOSE,
)
# The template prints a null argument as Python does, and a model copies what it has seen.
_PYTHON = {"None": "null", "True": "true", "False": "false"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


def parse_call(text: str) -> Call | None:
    """None if the text between the marks is not a whole, well-formed call."""
    if not (call := _CALL.fullmatch(text)):
        return None
    try:
        arguments = json.loads(_WORD.sub(_as_json, call[2]), strict=False)
        return Call(call[1], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        return None


def _as_json(word: re.Match[str]) -> str:
    if word["text"] is not None:
        return json.dumps(word["text"])
    if word["same"]:
        return word["same"]
    bare = word["bare"].strip()
    if QUOTE in bare:
        raise ValueError("a string is not closed")
    return json.dumps(bare) + ":" if word["colon"] else _PYTHON.get(bare, bare)

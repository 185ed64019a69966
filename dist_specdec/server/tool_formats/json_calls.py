"""What the formats share whose calls are JSON objects with a name and arguments."""

import json
import re

from dist_specdec.server.tool_formats.interface import FUNCTION_NAME, ArgumentReader, CallRules
from dist_specdec.text import lark

# Models differ from their templates in white space, in the arguments' key and in a leading type.
HEAD = re.compile(
    rf"""\s*\{{\s* (?:"type"\s*:\s*"function"\s*,\s*)?
    "name"\s*:\s*"(?P<name>{FUNCTION_NAME})"\s*,\s* "(?:arguments|parameters)"\s*:\s*(?=\{{)""",
    re.VERBOSE | re.ASCII,
)


class JsonArguments(ArgumentReader):
    """Passes on a JSON object as it is written, up to its closing brace.

    Outside a string, `closes` ends it early.
    """

    def __init__(self, closes: str) -> None:
        self._closes = closes
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str, final: bool) -> tuple[str, str]:
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.ended = self.is_whole = True
                    return text[: at + 1], text[at + 1 :]
            elif self._closes and self._closes.startswith(text[at : at + len(self._closes)]):
                self.ended = text.startswith(self._closes, at)
                if self.ended or not final:
                    return text[:at], text[at:]
        return text, ""


def call_expression(rules: lark.Rules, wanted: CallRules, arguments_key: str) -> str:
    """The expression for one call, such as `{"name": "f", "arguments": {}}`.

    It is cut into the lexemes of JSON. llguidance takes the longest lexeme and never goes back, so
    a longer one would shut out an answer in JSON that begins alike.
    """

    def pieces(*texts: str) -> str:
        return " ".join(map(lark.literal, texts))

    calls = [
        f"{pieces(json.dumps(name), ', ', json.dumps(arguments_key), ': ')} "
        + rules.rule(lark.json_value(schema))
        for name, schema in wanted.functions.items()
    ]
    opening = pieces("{", '"name"', ": ")
    return rules.rule(f"{opening} {lark.one_of(calls)} {pieces('}')}")

"""Reading the arguments of Gemma 4's calls, which have bare keys and strings without escapes."""

import json
import re

from dist_specdec.server.tool_formats.interface import ArgumentReader

QUOTE = '<|"|>'  # a token on both sides of a string
CLOSES = "<tool_call|>"

_CONSTANT = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# The first template prints a null argument as Python does, and a model copies what it has seen.
_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


class Gemma4Arguments(ArgumentReader):
    """Translates arguments into JSON, a character at a time.

    It forgives what models do when nothing constrains them: strings in JSON's quotes or in none.
    """

    def __init__(self) -> None:
        self._brackets: list[str] = []  # those that are open
        self._expects_key = False
        self._bare = ""  # a key or a value without quotes, which is held until it ends
        self._quote = ""  # what will close the string that is open
        self._escaped = False  # after a backslash, between JSON's quotes

    def read(self, text: str, final: bool) -> tuple[str, str]:
        pieces = []
        at = 0
        while at < len(text) and not self.ended:
            ahead = text[at : at + len(CLOSES)]
            if not final and any(_may_become(token, ahead) for token in (QUOTE, CLOSES)):
                break
            if ahead.startswith(QUOTE) and self._quote != '"':
                pieces.append(self._end_bare() + '"')
                self._quote = "" if self._quote else QUOTE
                at += len(QUOTE)
            elif ahead == CLOSES and not self._quote:
                self.ended = True
            else:
                pieces.append(self._in_string(text[at]) if self._quote else self._outside(text[at]))
                at += 1
        if final or self.ended:
            pieces.append(self._end_bare())
        return "".join(pieces), text[at:]

    def _in_string(self, character: str) -> str:
        if self._quote == '"' and character >= " ":  # it is JSON already
            if character == '"' and not self._escaped:
                self._quote = ""
            self._escaped = character == "\\" and not self._escaped
            return character
        return json.dumps(character, ensure_ascii=False)[1:-1]

    def _outside(self, character: str) -> str:
        if character in "{[" and not self._bare:
            self._brackets.append(character)
            self._expects_key = character == "{"
            return character
        if character in "}]":
            value = self._end_bare()
            self._brackets.pop()
            self._expects_key = False
            self.ended = self.is_whole = not self._brackets
            return value + character
        if character == "," or (character == ":" and self._expects_key):
            word = self._end_bare()
            self._expects_key = character == "," and self._brackets[-1] == "{"
            return f"{word}{character} "
        if character == '"' and not self._bare:
            self._quote = character
            return character
        if self._bare or not character.isspace():
            self._bare += character
        return ""

    def _end_bare(self) -> str:
        """The JSON for the bare word that has just ended, if there is one."""
        word = self._bare.rstrip()
        self._bare = ""
        constant = _PYTHON_CONSTANTS.get(word, word)
        if not word or (_CONSTANT.fullmatch(constant) and not self._expects_key):
            return constant
        return json.dumps(word, ensure_ascii=False)


def _may_become(token: str, text: str) -> bool:
    return token.startswith(text) and token != text

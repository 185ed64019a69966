"""Gemma 4's tool calls: `<|tool_call>call:NAME{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

import re
from collections.abc import Collection
from typing import Self

from dist_specdec.server.tool_formats import probe
from dist_specdec.server.tool_formats.gemma4_arguments import CLOSES, QUOTE, Gemma4Arguments
from dist_specdec.server.tool_formats.gemma4_grammar import ValueRules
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
from dist_specdec.text.tokenizer import has_added_tokens, tokenize

_OPENS = "<|tool_call>"
_CALL = "call:"
_HEAD = re.compile(rf"\s*{_CALL}(?P<name>{FUNCTION_NAME})\s*(?=\{{)")
_PROBE_EXPECTED = (f"{_OPENS}{_CALL}{probe.CALLED}", f"response:{probe.CALLED}")

# The end of a prompt that lies outside any turn, perhaps with a thought that was opened there.
_AFTER_LAST_TURN = re.compile(r"<turn\|>\s*(?P<thought><\|channel>thought\n)?\Z")
_PROMPT_END = 16  # tokens; enough for that


class Gemma4Syntax(CallSyntax):
    """The `CallSyntax` of Gemma 4, which may begin a call without closing its thought."""

    opens = _OPENS
    closes = CLOSES
    is_reserved = True

    @property
    def delimiters(self) -> tuple[str, ...]:
        return _OPENS, CLOSES, QUOTE

    def match_head(self, text: str) -> re.Match[str] | None:
        return _HEAD.match(text)

    def may_be_call(self, text: str) -> bool:
        return _CALL.startswith(text.lstrip()[: len(_CALL)])

    def argument_reader(self) -> Gemma4Arguments:
        return Gemma4Arguments()


class Gemma4Tools(ToolFormat):
    """The `ToolFormat` of Gemma 4.

    Its first template takes results only inside the message that called, and needs `folds_results`.
    """

    def __init__(self, encoder: PromptEncoder, folds_results: bool) -> None:
        super().__init__(encoder)
        self._folds_results = folds_results

    @classmethod
    def detect(cls, encoder: PromptEncoder) -> Self | None:
        """This format, if the tokenizer has its tokens and the template renders its calls."""
        if not has_added_tokens(encoder.tokenizer, Gemma4Syntax().delimiters):
            return None
        for folds_results in (False, True):
            candidate = cls(encoder, folds_results)
            text = probe.render_probe(candidate)
            if all(expected in text for expected in _PROBE_EXPECTED):
                return candidate
        return None

    def syntax(self, names: Collection[str]) -> CallSyntax:
        return Gemma4Syntax()

    def grammar(self, rules: lark.Rules, wanted: CallRules) -> str:
        opens, closes, quote = map(self.token, Gemma4Syntax().delimiters)
        functions = [
            f"{lark.literal(_CALL + name)} {ValueRules(rules, schema, quote).expression()}"
            for name, schema in wanted.functions.items()
        ]
        call = f"{opens} {lark.one_of(functions)} {closes}"
        answers = [f"({call})+" if wanted.many else call]
        if wanted.answer is not None:
            answers.append(rules.rule(lark.json_value(wanted.answer)))
        return lark.one_of(answers)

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
        """Open the model's turn if the prompt ends after a closed one.

        The template leaves the model's turn open after tool results. But if text came with the
        calls, it ends the turn with that text, and opens none for the answer or its thought.
        """
        end = self.tokenizer.decode(prompt[-_PROMPT_END:], skip_special_tokens=False)
        if not (outside := _AFTER_LAST_TURN.search(end)):
            return prompt
        question = [probe.QUESTION]
        unopened = self.template.render(question, variables | {"add_generation_prompt": False})
        opening = self.template.render(question, variables).removeprefix(unopened)
        turn_at = len(prompt) - len(tokenize(self.tokenizer, outside["thought"] or ""))
        return [*prompt[:turn_at], *tokenize(self.tokenizer, opening), *prompt[turn_at:]]

"""The special tokens between which a reasoning model thinks before it answers."""

from typing import NamedTuple

PROMPT_TAIL = 4  # a template that opens or closes a thought does so within its last tokens


class ThoughtSyntax(NamedTuple):
    """How one family delimits a thought. Grammars and the server's `ReplyParser` look for it."""

    opens: str  # a special token
    label: str  # plain text that follows `opens` and is no part of the thought
    closes: str  # a special token

    @property
    def delimiters(self) -> tuple[str, str]:
        return self.opens, self.closes


# A model uses the first one whose tokens its tokenizer has.
THOUGHT_SYNTAXES = (
    ThoughtSyntax(opens="<|channel>", label="thought\n", closes="<channel|>"),  # Gemma 4
    ThoughtSyntax(opens="<think>", label="\n", closes="</think>"),  # Qwen3 and others
)

"""Refusing a text that is far too long for the model, without tokenizing all of it.

Tokenizing takes about 100 bytes of memory for each byte of text. No count of characters can decide
in its place: a token may have a hundred of them, and a normalizer may drop any number.
"""

import math

from tokenizers import Tokenizer

from dist_specdec.errors import RequestError
from dist_specdec.text.tokenizer import tokenize

_ALWAYS_READ = 1 << 16  # characters; so short a text is tokenized whole, and gets an exact count
_PIECE = 1 << 14  # characters that are tokenized at a time
# A cut changes the tokens beside it, usually one or two. These two margins allow for far more, so
# that only the exact count refuses a text which is near the limit.
_TOKENS_PER_CUT = 32
_FAR_BEYOND = 1.25


class PromptTooLong(RequestError):
    """The prompt leaves no room for a token of output."""


class LengthGuard:
    """Counts a text's tokens a piece at a time, and refuses it once they are far too many.

    A `Framing` has one, and starts a `Count` for each prompt.
    """

    def __init__(self, tokenizer: Tokenizer, max_seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.max_seq_len = max_seq_len
        added = tokenizer.get_added_tokens_decoder().values()
        # Such a token takes in all the white space beside it, which may reach into other pieces.
        self.swallows_space = any(token.lstrip or token.rstrip for token in added)

    def count(self, any_length: bool = False) -> "Count":
        """The count of a new text. With `any_length`, it never refuses."""
        return Count(self, math.inf if any_length else self.max_seq_len)

    def tokenize(self, text: str, any_length: bool = False) -> list[int]:
        """The token ids of a whole text, unless it is far too long."""
        self.count(any_length).add(text)
        return tokenize(self.tokenizer, text)


class Count:
    """A lower bound on the tokens of a text that may still be growing, as a template writes it."""

    def __init__(self, guard: LengthGuard, limit: float) -> None:
        self._guard = guard
        self._limit = limit
        self._tokens = 0
        self._characters = 0
        self._uncounted: list[str] = []
        self._due_at = max(_ALWAYS_READ, limit)  # characters; fewer are cheap, or likely to fit

    def add(self, text: str) -> None:
        """Take the text's next part. Raises `PromptTooLong` once the whole cannot fit."""
        self._uncounted.append(text)
        self._characters += len(text)
        if self._characters <= self._due_at:
            return
        uncounted = "".join(self._uncounted)
        self._uncounted.clear()
        self._due_at = self._characters + _PIECE
        for start in range(0, len(uncounted), _PIECE):
            self._count(uncounted[start : start + _PIECE])

    def _count(self, piece: str) -> None:
        guard = self._guard
        ids = tokenize(guard.tokenizer, piece.strip() if guard.swallows_space else piece)
        self._tokens += max(0, len(ids) - _TOKENS_PER_CUT)
        if self._tokens > _FAR_BEYOND * self._limit:
            raise PromptTooLong(
                f"the prompt has more than {self._limit} tokens, which is max_seq_len; shorten it"
            )

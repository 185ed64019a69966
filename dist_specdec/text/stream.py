"""From tokens to text that can be streamed, a token at a time."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from dist_specdec.text.stops import StopStrings, as_bytes
from dist_specdec.text.token_bytes import BYTE_TOKEN

_FIRST_MARK = 0xD800  # surrogates, which no decoded text holds


class TextStream:
    """An incremental detokenizer that watches for stop strings. Each `Generation` has one.

    Joined, the pieces from `take` equal the one-shot decoding, cut before any stop string.

    Text is first *unsettled*, while later tokens could change it (half a character; a run of byte
    tokens, which one bad byte spoils whole), then *held*, while it could begin a stop string.

    The `special` ids leave no text, except for `kept_tokens`, which the server parses. A stop
    string matches such a token only by spelling it whole. The token then stands in the held text,
    and in the stop string, as a *mark*: one character that no text can imitate.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: frozenset[int],
        stops: Sequence[str],
        kept_tokens: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._kept_tokens = kept_tokens
        names = [*map(tokenizer.id_to_token, special), *kept_tokens] if stops else []
        spelt = {name for name in names if name and any(name in stop for stop in stops)}
        self._marks = {name: chr(_FIRST_MARK + at) for at, name in enumerate(spelt)}
        self._text_of_mark = {
            ord(mark): name if name in kept_tokens else "" for name, mark in self._marks.items()
        }
        self._stops = StopStrings([*stops, *(_with_marks(stop, self._marks) for stop in stops)])
        self._context: list[int] = []  # settled tokens, decoded again for their effect on spacing
        self._context_length = 0
        self._unsettled: list[int] = []
        self._byte_run = bytearray()  # the held text, then the byte tokens that end `_unsettled`
        self._held = ""
        self._exempt = 0  # characters, from the first held one, that came too early to end a stop
        self._ready: list[str] = []

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token. True if it completes a stop string, which counts only if it `may_stop`."""
        name = self._tokenizer.id_to_token(token)
        if name in self._marks:
            text = self._settle() + self._marks[name]
            if self._cut_at_stop(text, may_stop):
                return True
            self._release(text)
            return False
        if name and name in self._kept_tokens:
            self._ready.append(self._settle() + name)
            self._held = ""
            self._exempt = 0
            return False
        if name is None or token in self._special:
            return False
        self._unsettled.append(token)
        if byte := BYTE_TOKEN.fullmatch(name):
            if not self._byte_run:
                self._byte_run += as_bytes(self._held)
            self._byte_run += bytes.fromhex(byte[1])
            if not self._stops.may_end(self._byte_run):
                return False  # decoding a run again for each of its bytes would be quadratic
        else:
            self._byte_run.clear()
        fresh = self._unsettled_text()
        text = self._held + fresh
        if self._cut_at_stop(text, may_stop):
            return True
        if fresh.endswith("\ufffd") or byte:
            return False
        self._context = self._unsettled
        self._unsettled = []
        self._context_length = len(self._decode(self._context))
        self._release(text)
        return False

    def take(self, final: bool) -> str:
        """The text that is new since the last call, and if `final`, all that was held back."""
        ready = "".join(self._ready)
        self._ready = []
        text = ready + self._held + self._unsettled_text() if final else ready
        return text.translate(self._text_of_mark)

    def _cut_at_stop(self, text: str, may_stop: bool) -> bool:
        """Whether `text`, which is all that is not yet ready, has a stop string that counts."""
        if not may_stop:
            self._exempt = max(self._exempt, len(text.rstrip("\ufffd")))
            return False
        start = self._stops.first_match(text, searched=max(len(self._held), self._exempt))
        if start is None:
            return False
        self._held = text[:start]
        self._unsettled = []
        return True

    def _release(self, text: str) -> None:
        """Make settled `text` ready, but hold an ending that could begin a stop string."""
        safe = self._stops.partial_match(text) if self._stops else len(text)
        self._ready.append(text[:safe])
        self._held = text[safe:]
        self._exempt = max(0, self._exempt - safe)

    def _settle(self) -> str:
        """The held and the unsettled text, now that a token has come which ends any character."""
        text = self._held + self._unsettled_text()
        self._unsettled = []
        self._byte_run.clear()
        return text

    def _unsettled_text(self) -> str:
        """The unsettled tokens' text, as it stands."""
        return self._decode(self._context + self._unsettled)[self._context_length :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


def special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The ids that decoding leaves out of the text, such as BOS and the end of a turn."""
    added = tokenizer.get_added_tokens_decoder()
    return frozenset(number for number, token in added.items() if token.special)


def _with_marks(stop: str, marks: dict[str, str]) -> str:
    """`stop` with each token that it spells replaced by its mark."""
    longest_first = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
    return re.sub(longest_first, lambda name: marks[name[0]], stop) if marks else stop

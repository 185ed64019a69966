"""The tokens that a constrained output may use where it is free: in a thought, or before a call."""

from collections.abc import Collection, Iterable

from tokenizers import Tokenizer

from dist_specdec.text.stream import special_ids
from dist_specdec.text.token_bytes import TokenBytes


class FreeText:
    """Masks of every token but those that would finish spelling out a delimiter. For `Grammar`.

    The grammar follows the delimiters as tokens, and the server's parser as text. If ordinary
    tokens could spell `<tool_call>`, the parser would report a call that nothing had constrained.
    """

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: Iterable[int]) -> None:
        self._token_bytes = TokenBytes(tokenizer)
        self._special = special_ids(tokenizer)
        size = -(-vocab // 8)
        everything = (1 << vocab) - 1
        stops = sum(1 << stop for stop in stop_ids)
        self._all = everything.to_bytes(size, "little")
        self._all_but_stops = (everything & ~stops).to_bytes(size, "little")
        self._finishers: dict[bytes, list[int]] = {}  # tokens, by an ending that they begin with
        self._with_bracket = {  # every delimiter ends with one
            number: self._token_bytes(number)
            for name, number in tokenizer.get_vocab().items()
            if ">" in name and number < vocab and number not in self._special
        }

    def extend(self, begun: bytes, token: int, delimiters: Collection[bytes]) -> bytes:
        """The start of a delimiter with which the text ends after `token`, if it had `begun`."""
        text = begun if token in self._special else begun + self._token_bytes(token)
        ending = text[max(0, text.rfind(b"<")) :]
        is_start = any(each.startswith(ending) and each != ending for each in delimiters)
        return ending if is_start else b""

    def mask(self, begun: bytes, delimiters: Collection[bytes], may_stop: bool) -> bytes:
        """The tokens allowed after text that ends with `begun`."""
        usual = self._all if may_stop else self._all_but_stops
        if not begun:
            return usual
        mask = bytearray(usual)
        for delimiter in delimiters:
            if delimiter.startswith(begun):
                for token in self._finishing(delimiter.removeprefix(begun)):
                    mask[token >> 3] &= ~(1 << (token & 7))
        return bytes(mask)

    def _finishing(self, ending: bytes) -> list[int]:
        if ending not in self._finishers:
            candidates = self._with_bracket.items()
            self._finishers[ending] = [n for n, text in candidates if text.startswith(ending)]
        return self._finishers[ending]

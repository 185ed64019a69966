"""The bytes that single tokens stand for."""

import re

from tokenizers import Tokenizer

# SentencePiece's byte fallback has a token for each byte, such as <0x0A>.
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_SENTENCEPIECE_SPACE = "\u2581"
# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class TokenBytes:
    """A function from a token id to its bytes, which the server reports with logprobs.

    Decoding a token alone would lose a leading space, or part of a character.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_ids = frozenset(tokenizer.get_added_tokens_decoder())
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)

    def __call__(self, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token) or ""  # a padding row has none
        if token in self._added_ids:
            return name.encode()
        if self._byte_level and set(name) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace(_SENTENCEPIECE_SPACE, " ").encode()

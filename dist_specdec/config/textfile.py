"""Reading text files as people save them."""

import sys
from pathlib import Path

from dist_specdec.errors import ConfigError

# Legacy code pages are left out: a guess between them would silently change a prompt.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_text(path: Path) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32 and any line ending. `-` is standard input."""
    import chardet  # slow to import, and most engines read no file

    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    sample = data[:4096] * 8  # repeated, since chardet will not judge a few bytes
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: not valid {encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: a NUL character; save the file as UTF-8 text")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

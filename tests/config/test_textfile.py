import pytest

from dist_specdec import ConfigError
from dist_specdec.config.textfile import read_text

TEXTS = [
    "Hi\n",
    "“Why is the sky blue?” she asked.\n",
    "一 means one. What does it look like?\n",
    "🙂 Explain this emoji.\nAnd café.\n",
    "Почему небо синее?",
    "[1, 2, 3]\n",
    "Why?\n" * 2000 + "Größe\n",
]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
def test_a_file_reads_the_same_with_or_without_a_byte_order_mark(text, encoding, mark, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes((mark + text).encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    "text", ["\x1b[1mbold\x1b[0m", "~{a~}", "+ADw-", "天空" * 3000, ""], ids=range(5)
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_odd_text_is_not_taken_for_another_encoding(text, encoding, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize("text", ["one\ncafé", "one\nit\u2019s “ok”"])
def test_a_legacy_code_page_is_refused_and_not_guessed(text, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(ConfigError, match="line 2: not valid UTF-8"):
        read_text(path)

import io
import json

import pytest

from tests.builders import local
from tests.models import seq2seq_models as small
from tests.models.seq2seq_models import LANGUAGES

FLAGS = ["--source-lang", "eng_Latn", "--target-lang", "deu_Latn", "--max-tokens", 12]


@pytest.fixture
def translate(run, monkeypatch):
    def translate(text, *flags):
        monkeypatch.setattr("sys.stdin", None if text is None else io.StringIO(text))
        return run("translate", "--target", small.folder("m2m_100"), "--runtime", "local", *flags)

    return translate


def afresh(*sources):
    with local(small.folder("m2m_100")) as engine:
        return [r.text for r in engine.generate_many(sources, max_tokens=12, **LANGUAGES)]


def test_each_line_is_answered_and_a_blank_one_ends_the_sentence(translate):
    ended = translate("the\nthe cat\n\n\nthe cat", *FLAGS, "--json", "--prefix", "so ")
    records = [json.loads(line) for line in ended.out.splitlines()]
    short, long = afresh("so the", "so the cat")
    assert [(r["sentence"], r["source"], r["text"], r["final"]) for r in records] == [
        (0, "the", short, False),
        (0, "the cat", long, False),
        (0, "the cat", long, True),
        (1, "the cat", long, False),
        (1, "the cat", long, True),
    ]
    assert [record["stable"] for record in records[2:]] == [long, "", long]
    assert ended.code == 0


def test_a_line_that_is_too_long_is_reported_and_skipped(translate):
    ended = translate(f"the\n{'a ' * 200}\nthe\n", *FLAGS)
    (text,) = afresh("the")
    assert ended.out.splitlines() == [f"[{text}]", f"{text} []", text]
    assert "line 2: the source has 202 tokens" in ended.err
    assert ended.code == 2


def test_an_unknown_language_is_refused_before_loading(translate):
    ended = translate("the\n", "--source-lang", "eng_Latn", "--target-lang", "french")
    assert (ended.code, ended.out) == (2, "")
    assert "the nearest codes are fra_Latn" in ended.err
    assert "Loading" not in ended.err


def test_a_closed_standard_input_is_refused(translate):
    ended = translate(None, *FLAGS)
    assert ended.code == 2
    assert "standard input is closed" in ended.err


def test_generate_takes_the_languages_and_plan_needs_only_the_config(run):
    models = ["--target", small.folder("m2m_100"), "--draft", small.folder("m2m_100", 0.15)]
    ended = run("generate", *models, "--runtime", "local", "--prompt", "a cat", "--compare", *FLAGS)
    assert ended.out.splitlines() == afresh("a cat")
    assert "lossless" in ended.err
    ended = run("plan", *models, "--max-batch", 1, "--json")
    # Two models, two kinds of attention, two layers, K and V; 96 rows and a spare page.
    assert json.loads(ended.out)["ranks"][0]["kv_bytes"] == 2 * 2 * 2 * 2 * (96 + 16) * 48 * 4

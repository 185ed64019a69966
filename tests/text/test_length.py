"""Texts far too long are refused after little work, and none that fits is, by the exact count."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers

from dist_specdec import RequestError
from dist_specdec.config.request import make_request
from dist_specdec.text import length
from dist_specdec.text.length import LengthGuard, PromptTooLong
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import plan
from tests.support import GEMMA
from tests.text.test_stream import PIECES, byte_fallback, byte_level

HUGE = "The quick brown fox. " * 200_000


def forgetful():
    """It drops some characters, folds spaces, and makes one token of any run of unknown ones."""
    pieces = [("<unk>", 0.0), *((piece, -1.0) for piece in [*"abthe \n", "the", "aab"])]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("€", ""), normalizers.Replace(Regex(" +"), " ")]
    )
    return tokenizer


def swallowing():
    tokenizer = byte_fallback()
    tokenizer.add_tokens([AddedToken("<a>", lstrip=True, rstrip=True)])
    return tokenizer


@pytest.mark.parametrize("make", [byte_fallback, byte_level, forgetful, swallowing])
def test_a_text_that_just_fits_is_never_refused(make, monkeypatch):
    monkeypatch.setattr(length, "_ALWAYS_READ", 0)
    monkeypatch.setattr(length, "_PIECE", 101)
    tokenizer, rng = make(), random.Random(0)
    texts = [piece * 1500 + "<a>" + piece * 1500 for piece in PIECES]
    texts += [
        "".join(p * rng.choice([1, 2, 300]) for p in rng.sample(PIECES, 9)) for _ in range(30)
    ]
    for text in texts:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert LengthGuard(tokenizer, max_seq_len=len(ids)).tokenize(text) == ids


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that the guard has tokenized."""
    lengths, tokenize = [], length.tokenize

    def counted(tokenizer, text):
        lengths.append(len(text))
        return tokenize(tokenizer, text)

    monkeypatch.setattr(length, "tokenize", counted)
    return lengths


@pytest.mark.parametrize("max_seq_len", [2048, 262_144])
def test_the_work_follows_the_context_and_not_the_text(max_seq_len, tokenized):
    tokenizer = byte_fallback()
    characters_a_token = 2100 / len(tokenizer.encode(HUGE[:2100]))
    with pytest.raises(PromptTooLong, match=f"more than {max_seq_len} tokens"):
        LengthGuard(tokenizer, max_seq_len).tokenize(HUGE)
    assert max(tokenized) <= 2**14
    assert sum(tokenized) < 1.3 * max_seq_len * characters_a_token + 2**14


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        (HUGE, {"raw": True}),
        (HUGE, {}),
        ([{"role": "user", "content": [{"type": "text", "text": HUGE}]}], {}),
        (
            [{"role": "assistant", "content": HUGE}],
            {"chat_template_kwargs": {"continue_final_message": True}},
        ),
        ([{"role": "user", "content": HUGE[:2000]}] * 2000, {}),
    ],
    ids=["raw", "turn", "parts", "continued", "many turns"],
)
def test_every_form_of_prompt_is_refused_early(prompt, params, tokenized):
    with pytest.raises(RequestError, match="more than 2048 tokens"):
        PromptEncoder(plan(GEMMA, max_seq_len=2048)).encode(make_request(prompt, params))
    assert 0 < sum(tokenized) <= 2**16

"""Where generation stops, and which drafts' tokenizers are near enough to the target's."""

import pytest
from tokenizers import Tokenizer

from dist_specdec.text.stream import TextStream, special_ids
from tests.builders import edit_json, local, plan, read_json, variant
from tests.support import GEMMA

TOKENIZER = Tokenizer.from_file(str(GEMMA / "tokenizer.json"))
QUESTION = "Explain string methods."


def test_an_end_of_turn_that_only_the_tokenizer_names_stops_the_output(gemma, tmp_path):
    whole = gemma.generate(QUESTION, max_tokens=200)
    assert whole.token_ids[-1] == TOKENIZER.token_to_id("<turn|>")
    folder = variant(GEMMA, tmp_path / "tuned", {"eos_token_id": 0, "text_config.eos_token_id": 0})
    edit_json(folder / "generation_config.json", {"eos_token_id": 0})
    edit_json(folder / "tokenizer_config.json", {"eos_token": "<turn|>"})
    with local(folder) as engine:
        assert engine.generate(QUESTION, max_tokens=200).token_ids == whole.token_ids
        longer = len(whole.token_ids) + 2
        for params in ({"ignore_eos": True}, {"min_tokens": longer}):
            assert len(engine.generate(QUESTION, max_tokens=longer, **params).token_ids) == longer
        spelt = engine.generate(QUESTION, max_tokens=200, ignore_eos=True, stop="<turn|>")
        assert (spelt.text, spelt.token_ids) == (whole.text, whole.token_ids)


def test_an_eos_token_beyond_the_models_vocabulary_is_no_stop_id(tmp_path):
    folder = variant(GEMMA, tmp_path / "tuned")
    edit_json(folder / "tokenizer_config.json", {"eos_token": "<not in the vocabulary>"})
    assert plan(folder).target.stop_ids == plan(GEMMA).target.stop_ids


@pytest.mark.parametrize("kept", [(), ("<channel|>",)])
@pytest.mark.parametrize(
    ("said", "stop", "before"),
    [
        ("a€<channel|>b", "<channel|>", "a€"),
        ("a\n<channel|>b", "\n<channel|>", "a"),
        ("a<channel|>c<channel|>€b", "<channel|>€", "a<channel|>c"),
        ("a<channel|><turn|>b", "<channel|><turn|>", "a"),
        ("a<turn|>b<channel|>", "<channel|>", "ab"),
        ("a<channel|>b", "<channel|>c", None),
        ("a<channel|>", "<channel|>c", None),
        ("a<channel|>b", "channel", None),
    ],
)
def test_a_stop_string_matches_a_special_token_that_it_spells(said, stop, before, kept):
    stream = TextStream(TOKENIZER, special_ids(TOKENIZER), [stop], kept)
    text = ""
    for token in TOKENIZER.encode(said, add_special_tokens=False).ids:
        stopped = stream.push(token, may_stop=True)
        text += stream.take(final=False)
        if stopped:
            break
    expected = said if before is None else before
    assert stopped == (before is not None)
    assert text + stream.take(final=True) == expected.replace("<channel|>", "".join(kept))


def test_a_special_token_stops_nothing_before_min_tokens_and_does_when_spelt_out():
    stream = TextStream(TOKENIZER, special_ids(TOKENIZER), ["<turn|>"])
    assert not stream.push(TOKENIZER.token_to_id("<turn|>"), may_stop=False)
    letters = [TOKENIZER.token_to_id(f"<0x{byte:02X}>") for byte in b"a<turn|>"]
    assert [stream.push(token, may_stop=True) for token in letters] == [False] * 7 + [True]
    assert stream.take(final=True) == "a"


@pytest.mark.parametrize("is_added", [False, True])
def test_a_draft_with_a_renamed_and_a_new_token_runs(is_added, gemma, tmp_path, caplog):
    file = variant(GEMMA, tmp_path / "draft") / "tokenizer.json"
    whole = read_json(file)
    vocab, added = whole["model"]["vocab"], whole["added_tokens"]
    vocab["<tool>"] = vocab.pop("<unused46>")
    added += [added[0] | {"id": 46, "content": "<tool>"}] * is_added
    added += [added[0] | {"id": len(vocab), "content": "<new>"}]
    edit_json(file, {"model.vocab": vocab, "added_tokens": added})
    with local(GEMMA, draft=file.parent, chain=2) as engine:
        result = engine.generate(QUESTION, max_tokens=9)
    assert result.token_ids == gemma.generate(QUESTION, max_tokens=9).token_ids
    assert "id 46 is '<tool>' here and '<unused46>' there" in caplog.text

"""Stop rules and streamed text, against decoding everything again after every token."""

import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dist_specdec.config.request import make_request
from dist_specdec.driver.generation import Generation
from dist_specdec.protocol import Outcome
from dist_specdec.results import Logprob
from dist_specdec.text.stream import TextStream, special_ids
from tests.driver.simulation import simulated_plan
from tests.support import GEMMA

PIECES = ["the", " the", " a", "ab", "aab", " ", "  ", "\n", "\n\n", "é", "€", "€€", "😀", "日本語"]
PLAN = simulated_plan()


def byte_fallback():
    return Tokenizer.from_file(str(GEMMA / "tokenizer.json"))


def byte_fallback_that_strips_a_leading_space():
    tokenizer = byte_fallback()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def byte_level():
    """Some of its tokens hold the end of one character and the start of the next."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=275,
        initial_alphabet=alphabet,
        special_tokens=["<a>", "<b>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the aab the", "日本語", "旧本誌", "旦本誰"], trainer)
    return tokenizer


@pytest.fixture(
    scope="module", params=[byte_fallback, byte_fallback_that_strips_a_leading_space, byte_level]
)
def tokenizer(request):
    return request.param()


def random_tokens(rng, tokenizer):
    """Text, with stray bytes, special tokens and ids beyond the tokenizer thrown in."""
    text = "".join(rng.choices(PIECES, k=rng.randint(1, 14)))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    for _ in range(rng.choice([0, 0, 1, 3])):
        stray = rng.choice([rng.choice(ids), rng.randrange(tokenizer.get_vocab_size()), 0, 5000])
        ids.insert(rng.randint(0, len(ids)), stray)
    return ids


def one_at_a_time(tokenizer, ids, stop=(), stop_token_ids=(), min_tokens=0):
    """A stop string counts when it first appears, unless that is before `min_tokens`."""
    seen = set()
    for count in range(1, len(ids) + 1):
        if ids[count - 1] in stop_token_ids:
            return tokenizer.decode(ids[: count - 1]), ids[:count], "stop"
        text = tokenizer.decode(ids[:count])
        found = {(at, s) for s in stop for at in range(len(text)) if text.startswith(s, at)}
        if count >= min_tokens and found - seen:
            return text[: min(found - seen)[0]], ids[:count], "stop"
        seen |= found
    return text, ids, "length"


def in_rounds(tokenizer, ids, sizes, **params):
    """The deltas when `ids` arrive in rounds of `sizes()` tokens, each with a rejected tail."""
    request = make_request(
        [1], {"max_tokens": len(ids), "ignore_eos": True, "logprobs": 0, **params}
    )
    text, deltas = TextStream(tokenizer, special_ids(tokenizer), request.params.stop), []
    generation = Generation(replace(request, streams=True), [1], PLAN, text, deltas.append)
    while True:
        size = sizes()
        tokens, ids = ids[:size] + ids[:2], ids[size:]
        outcome = Outcome(tokens[:-1], tokens, [Logprob(token, 0.0, {}) for token in tokens])
        if reason := generation.emit(outcome, min(size, len(tokens)) - 1, True):
            generation.finish(reason)
            return deltas
        generation.report()


def check(tokenizer, ids, rng, **params):
    deltas = in_rounds(tokenizer, ids, lambda: rng.randint(1, 9), **params)
    result = deltas[-1].result
    expected = one_at_a_time(tokenizer, ids, **params)
    assert (result.text, result.token_ids, result.finish_reason) == expected, (ids, params)
    assert "".join(delta.text for delta in deltas) == result.text
    assert [token for delta in deltas for token in delta.token_ids] == result.token_ids
    assert [each.token_id for delta in deltas for each in delta.logprobs] == result.token_ids
    assert [each.token_id for each in result.logprobs] == result.token_ids
    return result


def random_stops(rng, text):
    starts = [rng.randrange(len(text) + 1) for _ in range(rng.randint(1, 3))]
    return [text[at : at + rng.randint(1, 6)] + rng.choice(["", "", "b"]) or "ab" for at in starts]


def test_joined_deltas_equal_the_one_shot_decoding(tokenizer):
    rng = random.Random(0)
    for _ in range(400):
        check(tokenizer, random_tokens(rng, tokenizer), rng)


def test_stop_strings_and_ids_cut_where_single_tokens_would(tokenizer):
    rng, reasons = random.Random(1), []
    for _ in range(1500):
        ids = random_tokens(rng, tokenizer)
        stop, stop_ids = (
            random_stops(rng, tokenizer.decode(ids)),
            rng.sample(ids, rng.random() < 0.2),
        )
        reasons.append(check(tokenizer, ids, rng, stop=stop, stop_token_ids=stop_ids).finish_reason)
    assert min(reasons.count("stop"), reasons.count("length")) > 50


def test_a_stop_string_before_min_tokens_is_ordinary_text(tokenizer):
    rng = random.Random(2)
    for _ in range(1500):
        ids = random_tokens(rng, tokenizer)
        stop = random_stops(rng, tokenizer.decode(ids).replace("\ufffd", ""))
        check(tokenizer, ids, rng, stop=stop, min_tokens=rng.randint(0, len(ids)))


def test_an_emoji_split_over_rounds_arrives_whole(tokenizer):
    ids = tokenizer.encode("a😀 the", add_special_tokens=False).ids
    texts = [delta.text for delta in in_rounds(tokenizer, ids, lambda: 1)]
    assert texts[:4] == ["a", "", "", ""]
    assert "".join(texts) == "a😀 the"


def test_text_is_held_only_while_it_could_begin_a_stop_string():
    tokenizer = byte_level()
    ids = [tokenizer.token_to_id(letter) for letter in "xENxEND"]
    texts = [delta.text for delta in in_rounds(tokenizer, ids, lambda: 1, stop="END")]
    assert texts == ["x", "", "", "ENx", "", "", ""]


@pytest.mark.parametrize("may_stop", [False, True])
def test_a_long_run_of_byte_tokens_is_not_decoded_again_for_each(may_stop, monkeypatch):
    tokenizer, text = byte_fallback(), "😀日本" * 300 + "€"
    stream, decoded = TextStream(tokenizer, frozenset(), ["\n\n", "本€"]), []
    decode = stream._decode
    monkeypatch.setattr(stream, "_decode", lambda tokens: decoded.extend(tokens) or decode(tokens))
    ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in text.encode()]
    assert [stream.push(token, may_stop) for token in ids] == [False] * len(ids[1:]) + [may_stop]
    assert stream.take(final=True) == (text[:-2] if may_stop else text)
    assert len(decoded) <= 3 * len(ids)

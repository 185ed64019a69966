"""What a request may say, and where it stops."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from dist_specdec import RequestError
from tests.client.engines import PROMPTS, start, token_ids
from tests.support import GEMMA

TOKENIZER = Tokenizer.from_file(str(GEMMA / "tokenizer.json"))
NONSENSE = {
    "max_tokens": [-1, 1.5, True, "many"],
    "min_tokens": [-1, 257],
    "temperature": [-0.1, float("nan"), float("inf"), "hot"],
    "top_k": [-2, 0.5],
    "top_p": [-0.1, 1.1, float("nan")],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, 0.5, "x"],
    "stop": ["", [""], [1], 7, {"a": 1}],
    "stop_token_ids": [[-1], [1024], ["a"], [True]],
    "ignore_eos": ["perhaps"],
    "repetition_penalty": [0, -1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "logprobs": [-1, 1025, True],
    "prompt_logprobs": [-1, 1025, True],
    "logit_bias": [
        *([[5, 1]], "5=1", {1024: 1}, {"-1": 1}, {"five": 1}, {5.0: 1}, {True: 1}, {5: 1, "05": 2}),
        *({5: bias} for bias in (101, -101, float("nan"), float("-inf"), "1", True, None)),
    ],
    "chain": [-1, 17, 1.5, "long"],
    "chat_template_kwargs": ["a=b", {"a": object()}],
    "json_schema": [[1], "{", {"type": "banana"}, {"const": {1, 2}}],
    "best_of": [2],
}


@pytest.mark.parametrize("name", NONSENSE)
def test_a_nonsense_or_unsupported_parameter_is_refused_by_name(gemma, name):
    for value in NONSENSE[name]:
        with pytest.raises(RequestError, match=name):
            gemma.generate("Hi", **{name: value})


def test_a_misspelt_parameter_is_refused_with_the_nearest_one(gemma):
    for call, prompt in (gemma.stream, "Hi"), (gemma.generate_many, ["Hi"]):
        with pytest.raises(RequestError, match="did you mean 'temperature'"):
            call(prompt, temprature=1)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        ([2, -1], "id -1"),
        ([2, 1.0], "a prompt is"),
        (b"Hi", "a prompt is"),
        ([{"role": "user"}], "message 1"),
        ({"prompt": "Hi", "messages": []}, "exactly one"),
    ],
)
def test_a_malformed_prompt_is_refused(gemma, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        gemma.generate(prompt)


def test_a_prompt_that_can_never_fit_is_refused_and_the_longest_that_can_is_served():
    with start(kv_cache_memory="1MB") as engine:
        limit = engine.status().max_seq_len
        with pytest.raises(RequestError, match=f"{limit} tokens.*kv_cache_memory"):
            engine.stream([5] * limit)
        results = engine.generate_many([[5] * (limit - 1), [6] * (limit - 20)], ignore_eos=True)
    assert [(len(r.token_ids), r.finish_reason) for r in results] == [(1, "length"), (20, "length")]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-5, "max_tokens": 10**30, "stop_token_ids": list(range(1024))},
        {"temperature": 1000, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300, "top_k": 10**30, "seed": -(2**63)},
        {"temperature": 1, "min_p": 1, "seed": 2**64 - 1},
    ],
)
def test_extreme_values_that_leave_one_candidate_are_greedy(gemma, extreme):
    found = gemma.generate(PROMPTS[0], **{"max_tokens": 12, **extreme}).token_ids
    assert found == gemma.generate(PROMPTS[0], max_tokens=len(found)).token_ids


def test_generate_many_takes_every_kind_of_prompt_with_parameters_of_its_own(gemma):
    ids = gemma.generate("Hi", max_tokens=1).prompt_token_ids
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    prompts = ["Hi", chat, ids, np.array(ids), {"turns": ["Hi", "And?"]}, {"messages": chat}]
    prompts += [{"prompt_token_ids": ids, "max_tokens": 2}]
    plain = gemma.generate(ids, max_tokens=5, chain=0).token_ids
    assert token_ids(gemma.generate_many(iter(prompts), max_tokens=5)) == [plain] * 6 + [plain[:2]]
    assert gemma.generate_many([]) == []
    with pytest.raises(RequestError, match="list of prompts"):
        gemma.generate_many("Hi")


@pytest.mark.parametrize("extra", [-1, 0, 1, 9])
def test_min_tokens_withholds_the_end_as_transformers_does(gemma, gemma_oracle, extra):
    free = min(gemma.generate_many(PROMPTS, max_tokens=60), key=lambda r: len(r.token_ids))
    prompt, least = free.prompt_token_ids, len(free.token_ids) + extra
    assert free.finish_reason == "stop"
    expected = gemma_oracle.generate(
        torch.tensor([prompt]), do_sample=False, min_new_tokens=least, max_new_tokens=least + 6
    )
    result = gemma.generate(prompt, min_tokens=least, max_tokens=least + 6)
    assert result.token_ids == expected[0, len(prompt) :].tolist()
    assert (result.token_ids == free.token_ids) == (extra < 0)


def test_a_stop_anywhere_in_or_across_chains_cuts_text_ids_and_logprobs():
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2, "temperature": 1, "seed": 0}
    with start(draft=GEMMA, chain=8) as engine:
        plain = engine.generate(PROMPTS[2], chain=0, **options)
        texts = [TOKENIZER.decode(plain.token_ids[:count]) for count in range(25)]
        for end in range(2, 25):  # from within one token to within the next
            stop = texts[end][max(0, len(texts[end - 1]) - 2) : len(texts[end - 1]) + 1]
            count = next(count for count, text in enumerate(texts) if stop in text)
            stream = engine.stream(PROMPTS[2], stop=[stop, "never"], **options)
            streamed, result = "".join(delta.text for delta in stream), stream.result
            assert streamed == result.text == plain.text[: plain.text.index(stop)]
            assert (result.token_ids, result.finish_reason) == (plain.token_ids[:count], "stop")
            assert result.logprobs == plain.logprobs[:count]
            assert result.stats.rounds == -(-(count - 1) // 9)

            token = plain.token_ids[end - 1]
            count = plain.token_ids.index(token)
            result = engine.generate(PROMPTS[2], stop_token_ids=token, **options)
            assert (result.text, result.token_ids) == (texts[count], plain.token_ids[: count + 1])


@pytest.mark.parametrize("chain", [0, 4])
def test_a_stream_of_stray_bytes_adds_up_to_the_one_shot_decoding(gemma, chain):
    options = {"temperature": 1000, "seed": 0, "max_tokens": 200, "ignore_eos": True}
    stream = gemma.stream(PROMPTS[0], chain=chain, **options)
    text = "".join(delta.text for delta in stream)
    assert text == stream.result.text == TOKENIZER.decode(stream.result.token_ids)
    assert "\ufffd" in text

"""`echo`, `prompt_logprobs` and sampling fields over HTTP, on a real engine."""

import itertools

import pytest
import torch

from tests.server.servers import CHAT, COMPLETIONS, HELLO, events

PROMPT = "A function 🙂 returns<turn|> its"
GREEDY = {"temperature": 0, "max_tokens": 5, "return_token_ids": True}


def whole(client, path, **fields):
    status, body = client.ask(path, fields)
    assert status == 200, body
    return body


def streamed(client, path, **fields):
    return events(whole(client, path, stream=True, **fields))


def oracle_logprobs(oracle, ids):
    """transformers' log-probabilities for each token but the first, as `[tokens - 1, vocab]`."""
    return oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_scores_prompt_and_output_as_transformers_does(real, gemma_oracle, max_tokens):
    asked = GREEDY | {"prompt": PROMPT, "max_tokens": max_tokens}
    answer = whole(real, COMPLETIONS, **asked, echo=True, logprobs=2)
    (choice,), (plain,) = answer["choices"], whole(real, COMPLETIONS, **asked)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (PROMPT + plain["text"], "length")
    assert answer["usage"]["completion_tokens"] == len(choice["token_ids"]) == max_tokens
    assert "prompt_logprobs" not in choice

    ids, logprobs = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    assert {len(column) for column in logprobs.values()} == {len(ids)}
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    for at, row in enumerate(oracle_logprobs(gemma_oracle, ids), 1):
        assert logprobs["token_logprobs"][at] == pytest.approx(row[ids[at]].item(), abs=1e-3)
        shown = {*row.topk(2).indices.tolist(), ids[at]}
        expected = sorted(row[token].item() for token in shown)
        assert sorted(logprobs["top_logprobs"][at].values()) == pytest.approx(expected, abs=1e-3)


def test_echoed_offsets_point_into_the_text(real):
    """The BOS that the server adds is not in the text. Token ids are spelt out in full."""
    asked = GREEDY | {"echo": True, "logprobs": 0}
    (from_text,) = whole(real, COMPLETIONS, prompt=PROMPT, **asked)["choices"]
    (from_ids,) = whole(real, COMPLETIONS, prompt=from_text["prompt_token_ids"], **asked)["choices"]
    assert from_ids["text"] == "<bos>" + from_text["text"]
    for choice, start in [(from_text, ""), (from_ids, "<bos>")]:
        text, logprobs = choice["text"], choice["logprobs"]
        bounds = itertools.pairwise([*logprobs["text_offset"], len(text)])
        first, *pieces = (text[begin:end] for begin, end in bounds)
        assert first == start
        for token, piece in zip(logprobs["tokens"][1:], pieces, strict=True):
            assert piece in ("", "🙂") if token.startswith("bytes:") else piece == token


@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.parametrize("max_tokens", [0, 9])
def test_a_streamed_echo_joins_into_the_whole_one(real, logprobs, max_tokens):
    prompts = [PROMPT, "The class"]
    asked = {"prompt": prompts, "n": 2, "seed": 3, "echo": True, "logprobs": logprobs}
    asked["max_tokens"] = max_tokens
    parts = [chunk["choices"][0] for chunk in streamed(real, COMPLETIONS, **asked)]
    for choice in whole(real, COMPLETIONS, **asked)["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert choice["text"].startswith(prompts[choice["index"] // 2])
        assert (choice["logprobs"] is None) == (logprobs is None)
        for key, column in (choice["logprobs"] or {}).items():
            assert [each for part in own for each in part["logprobs"][key]] == column


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_prompt_logprobs_have_vllms_shape_and_place(real, gemma_oracle, path, max_tokens):
    def holder(body):
        return body if path == CHAT else body["choices"][0]

    asked = {"messages": HELLO} if path == CHAT else {"prompt": PROMPT}
    asked |= GREEDY | {"prompt_logprobs": 2, "max_tokens": max_tokens}
    answer = whole(real, path, **asked)
    ids = answer["choices"][0]["prompt_token_ids"]
    first, *entries = holder(answer)["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(ids[1:], entries, oracle_logprobs(gemma_oracle, ids), strict=True):
        best, second = row.topk(2).indices.tolist()
        ranks = {token: None} | {best: 1, second: 2}
        assert [(int(key), each["rank"]) for key, each in entry.items()] == list(ranks.items())
        logprobs = [each["logprob"] for each in entry.values()]
        assert logprobs == pytest.approx(row[list(ranks)].tolist(), abs=1e-3)
    own_tokens = "".join(next(iter(entry.values()))["decoded_token"] for entry in entries)
    assert own_tokens.endswith("model:" if path == CHAT else " returns<turn|> its")

    opening, *later = (holder(chunk) for chunk in streamed(real, path, **asked))
    assert opening["prompt_logprobs"] == [first, *entries]
    assert not any("prompt_logprobs" in each for each in later)


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 4), (4, 1)])
def test_echo_and_prompt_logprobs_each_keep_their_own_count(real, logprobs, prompt_logprobs):
    def choice(**fields):
        return whole(real, COMPLETIONS, prompt=PROMPT, **GREEDY, **fields)["choices"][0]

    both = choice(echo=True, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    assert both["logprobs"] == choice(echo=True, logprobs=logprobs)["logprobs"]
    assert both["prompt_logprobs"] == choice(prompt_logprobs=prompt_logprobs)["prompt_logprobs"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_top_p_0_is_greedy_and_a_bias_forces_or_bans_a_token(real, path):
    def tokens(**fields):
        prompt = {"messages": HELLO} if path == CHAT else {"prompt": PROMPT}
        return whole(real, path, **prompt, **GREEDY | fields)["choices"][0]["token_ids"]

    greedy = tokens()
    assert tokens(temperature=2, top_p=0) == greedy
    assert tokens(logit_bias={"500": 100}) == [500] * 5
    assert greedy[0] not in tokens(logit_bias={str(greedy[0]): -100})

"""A request that changes its driver after every delta gives what an undisturbed one gives."""

import queue
from dataclasses import replace

import pytest

import dist_specdec
from dist_specdec import RequestError
from dist_specdec.config.request import Progress, make_request
from dist_specdec.runtime.replicas.flight import Flight
from tests.support import GEMMA, GEMMA_HEAD

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
CASES = {
    "greedy": {"max_tokens": 24},
    "a drawn seed": {"max_tokens": 40, "temperature": 3.0, "ignore_eos": True},  # broken UTF-8 too
    "penalties": {"max_tokens": 24, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    "scores": {"max_tokens": 12, "logprobs": 2, "prompt_logprobs": 1},
    "scores alone": {"max_tokens": 0, "prompt_logprobs": 1},
    "a schema": {"max_tokens": 60, "json_schema": SCHEMA, "temperature": 1.0, "seed": 3},
    "min_tokens": {"max_tokens": 40, "min_tokens": 12, "stop": [" "]},
}
PROMPT = "Why is the sky blue?"


@pytest.fixture(scope="module")
def exact():
    """gemma4-tiny in bf16, where a prefill has the bits of decoding."""

    with dist_specdec.start(GEMMA, draft=GEMMA_HEAD, chain=3, runtime="local") as engine:
        yield engine


def hopping(engine, params, streams=True):
    """The deltas of a request that takes one from each submission, and the count of those."""
    received, hops = [], 0
    flight = Flight(replace(make_request(PROMPT, params), streams=streams), received.append)
    while not (received and received[-1].result):
        deltas = queue.SimpleQueue()
        ticket = engine._driver.submit(flight.remainder(), deltas.put)
        flight.admit(ticket.prompt)
        flight.take(deltas.get())
        ticket.cancel()
        hops += 1
    return received, hops


def assert_undisturbed(engine, params, deltas):
    result = deltas[-1].result
    expected = engine.generate(PROMPT, **params | {"seed": result.seed})
    assert replace(result, stats=None) == replace(expected, stats=None)
    assert "".join(delta.text for delta in deltas) == expected.text
    assert [token for delta in deltas for token in delta.token_ids] == expected.token_ids
    assert [each for delta in deltas for each in delta.logprobs or ()] == (expected.logprobs or [])
    scores = [delta.prompt_logprobs for delta in deltas]
    assert scores == [expected.prompt_logprobs] + [None] * (len(deltas) - 1)


@pytest.mark.parametrize("case", CASES)
def test_a_stream_resumes_after_any_delta(exact, case):
    deltas, hops = hopping(exact, CASES[case])
    assert_undisturbed(exact, CASES[case], deltas)
    assert hops == max(1, len(deltas[-1].result.token_ids))


def test_a_stop_string_is_found_across_drivers(exact):
    text = exact.generate(PROMPT, max_tokens=30, ignore_eos=True).text
    params = {"max_tokens": 30, "ignore_eos": True, "stop": [text[20:40]]}
    deltas, _ = hopping(exact, params)
    assert_undisturbed(exact, params, deltas)
    assert deltas[-1].result.text == text[: text.index(text[20:40])]


def test_a_request_that_does_not_stream_resumes_too_and_has_one_delta(exact):
    params = {"max_tokens": 80, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0}
    deltas, hops = hopping(exact, params, streams=False)
    assert_undisturbed(exact, params, deltas)
    assert (len(deltas), hops) == (1, 3)


def test_a_resumed_request_keeps_its_first_drivers_prompt(exact):
    request = replace(make_request("Today", {"max_tokens": 4}), progress=Progress([2, 388, 578]))
    deltas = queue.SimpleQueue()
    exact._driver.submit(request, deltas.put)
    assert deltas.get().token_ids == exact.generate([2, 388, 578], max_tokens=4).token_ids


@pytest.mark.parametrize("has_output", [False, True])
def test_a_driver_with_less_room_refuses_to_resume(exact, has_output):
    tokens = [388] * exact.status().max_seq_len
    request = make_request(PROMPT, {"max_tokens": 2 * len(tokens)})
    progress = Progress([2], tokens) if has_output else Progress(tokens)
    with pytest.raises(RequestError, match="lower max_seq_len"):
        exact._driver.submit(replace(request, progress=progress), lambda delta: None)

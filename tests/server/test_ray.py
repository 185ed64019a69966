"""One real server on Ray at TP 2, against the handle's tokens. The last test stops it."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.runtime.faults import PROMPTLY, actors, alive, eventually, inflict
from tests.server.servers import CHAT, COMPLETIONS, MODEL, events, program
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

pytestmark = pytest.mark.cluster

CASES = expected_cases(GEMMA_HEAD)
QUESTION = [{"role": "user", "content": "What is a function?"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine = ["--target", GEMMA, "--draft", GEMMA_HEAD, "--tp=2", "--chain=3", "--device=cpu"]
    engine += ["--dtype=float32", "--threads=1", "--max-batch=16"]
    http = ["--served-model-name", MODEL, "--max-body-size=256KiB", "--drain-timeout=120"]
    with program(tmp_path_factory.mktemp("server") / "log", *engine, *http) as server:
        yield server


def ranks(server):
    return actors(server.process, "RankActor")


def settled(server):
    metrics = server.metrics()
    names = ("choices_open", "running", "waiting", "kv_usage_ratio")
    return metrics["healthy"] and not any(metrics[name] for name in names) and metrics


def test_it_lists_its_model_and_loads_no_torch(server):
    assert [model.id for model in server.api.models.list()] == [MODEL]
    assert server.api.models.retrieve(MODEL).max_model_len > 0
    assert not any("libtorch" in each.path for each in server.process.memory_maps())


def test_completions_give_the_recorded_tokens_and_count_their_drafts(server, gemma):
    case, before = CASES[0], server.metrics()
    expected = gemma.generate(case["prompt_ids"], max_tokens=case["max_tokens"], trace=True)
    asked = {"max_tokens": case["max_tokens"], "temperature": 0, "extra_body": IDS}
    answer = server.complete(case["prompt_ids"], **asked)
    assert (answer.choices[0].token_ids, answer.choices[0].text) == (
        case["token_ids"],
        expected.text,
    )

    accepted = sum(entry["accepted"] for entry in expected.trace)
    rejected = sum(len(entry["proposed"]) for entry in expected.trace) - accepted
    drafts = answer.usage.completion_tokens_details
    assert drafts.accepted_prediction_tokens == accepted > 0
    assert drafts.rejected_prediction_tokens == rejected > 0
    assert answer.usage.total_tokens == len(case["prompt_ids"] + case["token_ids"])
    added = {key: value - before.get(key, 0) for key, value in server.metrics().items()}
    for name, counts in [
        ("accepted", expected.stats.accepted),
        ("reached", expected.stats.reached),
    ]:
        assert [added[f"drafts_{name}_total", depth] for depth in "012"] == counts
    assert sum(added["drafts_proposed_total", depth] for depth in "012") == accepted + rejected
    assert [added[f"{name}_seconds_count"] for name in ("first_token", "token", "request")] == [
        1
    ] * 3

    chunks = list(server.complete(case["prompt_ids"], stream=True, **asked))
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == case["token_ids"]
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_a_sampled_chat_gives_the_handles_tokens_and_logprobs_streamed_or_not(server, gemma):
    params, extra = {"seed": 5, "max_tokens": 200, "top_p": 0.9}, {"top_k": 40, "min_tokens": 150}
    expected = gemma.generate(QUESTION, temperature=1, logprobs=3, **params, **extra)
    asked = params | {"logprobs": True, "top_logprobs": 3, "extra_body": extra | IDS}
    answer = server.chat(QUESTION, **asked)
    (choice,) = answer.choices
    assert (choice.token_ids, choice.message.content) == (expected.token_ids, expected.text)
    assert choice.prompt_token_ids == expected.prompt_token_ids
    assert choice.finish_reason == expected.finish_reason
    for ours, theirs in zip(choice.logprobs.content, expected.logprobs, strict=True):
        values = [ours.logprob, *(top.logprob for top in ours.top_logprobs)]
        assert values == pytest.approx([theirs.logprob, *theirs.top.values()], abs=1e-3)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    opening, *chunks, last = server.chat(QUESTION, **asked, **usage)
    assert opening.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content or "" for part in parts) == expected.text
    assert [each for part in parts for each in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts] == [None] * len(parts[1:]) + [
        choice.finish_reason
    ]
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))
    assert last.usage.prompt_tokens_details.cached_tokens >= 16


def test_choices_differ_and_each_is_reproduced_by_its_seed(server, gemma):
    prompts, asked = ["A function", "The class"], {"n": 3, "seed": 1, "extra_body": IDS}
    answer = server.complete(prompts, **asked)
    assert answer.choices == server.complete(prompts, **asked).choices
    assert len({choice.text for choice in answer.choices}) == 6
    assert answer.choices[0].seed == 1
    for choice in answer.choices:
        params = {"raw": True, "temperature": 1, "max_tokens": 16, "seed": choice.seed}
        assert choice.token_ids == gemma.generate(prompts[choice.index // 3], **params).token_ids
    assert answer.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in answer.choices[::3])


def test_response_format_holds_the_output_to_its_schema(server):
    fields = {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 12}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"type": "object"}},
    }
    for choice in server.chat(QUESTION, response_format=wanted, n=4, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), wanted["json_schema"]["schema"])
    loose = server.chat(QUESTION, response_format={"type": "json_object"}, max_tokens=8)
    assert loose.choices[0].message.content.startswith("{")
    status, body = server.ask(CHAT, {"messages": QUESTION, "json_schema": {"type": "nothing"}})
    assert status == 400
    assert "json_schema cannot be used" in body["error"]["message"]


def test_the_engine_keeps_the_marks_of_a_thought(server):
    """So hot that any token may come, the opening of a thought among them."""
    asked = {"temperature": 1000, "max_tokens": 120, "n": 16, "seed": 1, "extra_body": IDS}
    choices = server.chat(QUESTION, **asked).choices
    thought = [100 in choice.token_ids[:-2] for choice in choices]
    assert any(thought)
    assert [hasattr(choice.message, "reasoning_content") for choice in choices] == thought


def test_64_unruly_clients_and_a_killed_rank_change_no_answer_and_leave_nothing(server, gemma):
    def params(number):
        prompt = CASES[number % len(CASES)]["prompt_ids"]
        sampling = {"seed": number, "temperature": number % 3 / 2}
        return {"prompt": prompt, "max_tokens": 150, "ignore_eos": True, **sampling}

    def whole(number):
        return server.ask(COMPLETIONS, params(number) | IDS)[1]["choices"][0]["token_ids"]

    def streamed(number, pause=0):
        connection, data = server.send(COMPLETIONS, params(number) | IDS | {"stream": True}), b""
        with contextlib.closing(connection):
            response = connection.getresponse()
            while part := response.read(500):
                data += part
                time.sleep(pause)
        return [token for e in events(data.decode()) for token in e["choices"][0]["token_ids"]]

    def slow(number):
        return streamed(number, pause=0.1)

    def leaves(number):
        endless = params(number) | {"max_tokens": 3500, "stream": number % 16 < 8}
        with contextlib.closing(server.send(COMPLETIONS, endless)):
            time.sleep(random.Random(number).uniform(0.1, 1))

    def malformed(number):
        return server.ask(COMPLETIONS, json.dumps(params(number))[:-number].encode())[0]

    def oversized(number):
        parts = [b" " * (1 << 16)] * 32
        return server.ask(COMPLETIONS, iter(parts) if number % 16 < 8 else b"".join(parts))[0]

    kinds = [whole, streamed, slow, leaves, whole, streamed, malformed, oversized] * 8
    fixed = {leaves: None, malformed: 400, oversized: 413}
    valid = [number for number, kind in enumerate(kinds) if kind not in fixed]
    tokens = iter(result.token_ids for result in gemma.generate_many(map(params, valid)))
    expected = [fixed[kind] if kind in fixed else next(tokens) for kind in kinds]

    def crowd(midway):
        with ThreadPoolExecutor(len(kinds)) as pool:
            outcomes = [pool.submit(kind, number) for number, kind in enumerate(kinds)]
            eventually(lambda: server.metrics().get("running", 0) >= 8)
            midway()
            assert [outcome.result() for outcome in outcomes] == expected
        return eventually(lambda: settled(server))

    def kill():
        inflict("kill", ranks(server)[1])
        eventually(lambda: server.health() == "recovering", PROMPTLY)

    level = crowd(lambda: None)
    after = crowd(kill)
    assert after["restarts_total"] == level["restarts_total"] + 1
    assert after["preemptions_total"] > level["preemptions_total"]
    assert after["responses_total", "499"] - level["responses_total", "499"] == kinds.count(leaves)
    assert after["choices_total", "length"] - level["choices_total", "length"] == len(valid)
    assert after["process_resident_memory_bytes"] < level["process_resident_memory_bytes"] + 8e6
    eventually(lambda: server.metrics()["process_open_fds"] <= level["process_open_fds"], PROMPTLY)


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "in a step"])
def test_health_is_bad_while_a_rank_is_paused(server, busy):
    restarts, victim = eventually(lambda: settled(server))["restarts_total"], ranks(server)[0]
    with ThreadPoolExecutor() as pool:
        inflict("suspend", victim)
        try:
            answers = [pool.submit(server.chat, QUESTION, max_tokens=4) for _ in range(busy)]
            eventually(lambda: server.health() == "stuck")
            assert len(server.ask("/health")[1]["silent_ranks"]) == 1  # its peer is not blamed
        finally:
            victim.resume()
        assert all(answer.result().choices for answer in answers)
    assert eventually(lambda: settled(server))["restarts_total"] == restarts


def test_sigterm_finishes_open_requests_refuses_new_ones_and_leaves_nothing(server):
    family, victim = server.process.children(recursive=True), ranks(server)[0]
    inflict("suspend", victim)  # keeps the request open
    try:
        stream = server.chat(QUESTION, stream=True, max_tokens=50, extra_body={"ignore_eos": True})
        server.process.terminate()
        eventually(lambda: server.health() == "draining")
        status, body = server.ask(CHAT, {"messages": QUESTION})
        assert (status, body["error"]["code"]) == (503, "shutting_down")
    finally:
        victim.resume()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(60) == 0
    eventually(lambda: not alive(family), PROMPTLY)
    log = server.log.read_text()
    assert "Traceback" not in log
    assert "function" not in log

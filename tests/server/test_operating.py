"""What operators and their tools rely on: ids, the access log, usage, fingerprints and tokens."""

import contextlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from dist_specdec import EngineError
from tests.runtime.faults import eventually
from tests.server.servers import CHAT, COMPLETIONS, HELLO, KEY, events
from tests.support import GEMMA

pytestmark = pytest.mark.timeout(60)

SECRET = "hunter2"
ASKED = {"messages": [{"role": "user", "content": SECRET}]}


def request_id(client, path, body=None, key=KEY, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(client.send(path, body, key, headers)) as connection:
        response = connection.getresponse()
        response.read()
    return response.getheader("x-request-id")


def logged(caplog, identifier):
    """The level and the fields of a request's line, which is written just after its response."""
    (record,) = eventually(
        lambda: [each for each in caplog.records if f" id={identifier} " in each.getMessage()]
    )
    return record.levelname, dict(word.split("=", 1) for word in record.getMessage().split())


def test_every_response_has_an_id_which_is_the_clients_if_that_is_sane(plain):
    plain.driver.script = "Hi<eos>"
    requests = [(CHAT, ASKED), (CHAT, ASKED | {"stream": True}), (CHAT, {}), (CHAT, ASKED, None)]
    requests += [("/tokenize", ASKED), ("/health",), ("/metrics",), ("/nowhere",), (CHAT,)]
    made = [request_id(plain, *request) for request in requests]
    for request in requests:
        assert request_id(plain, *request, x_request_id="Job-7:a/b==") == "Job-7:a/b=="
    for insane in ("", "two words", "status=200", "a" * 129, "é", "\x1b[0m"):
        made.append(request_id(plain, "/live", x_request_id=insane))
    assert all(re.fullmatch("req_[0-9a-f]{24}", each) for each in made)
    assert len(set(made)) == len(made)


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(plain, caplog):
    caplog.set_level(logging.DEBUG, "dist_specdec")
    plain.driver.script = f"{SECRET}<eos>"
    level, line = logged(caplog, request_id(plain, f"{CHAT}?{SECRET}", ASKED | {"n": 2}))
    assert float(line.pop("seconds")) >= 0
    assert line.pop("time").endswith("+00:00")
    assert (level, line) == (
        "INFO",
        {"id": line["id"], "client": "127.0.0.1", "method": "POST", "route": CHAT}
        | {"status": "200", "code": "-"}
        | {"prompt_tokens": str(len(plain.driver.requests[0].prompt))}
        | {"completion_tokens": str(2 * len(plain.driver.ids(plain.driver.script)))},
    )
    for request, expected in [
        ((CHAT, ASKED | {SECRET: 1}), ["INFO", CHAT, "400", "unsupported_parameter"]),
        ((f"/v1/models/{SECRET}",), ["INFO", "/v1/models/{name}", "404", "model_not_found"]),
        ((f"/{SECRET}",), ["INFO", "-", "404", "-"]),
        (("/metrics", None, SECRET), ["INFO", "/metrics", "401", "invalid_api_key"]),
        (("/health",), ["DEBUG", "/health", "200", "-"]),
    ]:
        level, line = logged(caplog, request_id(plain, *request, x_forwarded_for=SECRET))
        assert [level, line["route"], line["status"], line["code"]] == expected
    assert SECRET not in caplog.text


def test_the_log_tells_how_a_stream_ended(plain, caplog):
    caplog.set_level(logging.INFO, "dist_specdec")
    failed = plain.chat(stream=True)
    plain.driver.open[0].finish("error", EngineError("rank 1 died"))
    left = plain.chat(stream=True)
    plain.driver.say(plain.driver.open[0], [400, 401])
    next(left)
    left.close()
    for stream, expected in [(failed, ("503", "0")), (left, ("499", "2"))]:
        _, line = logged(caplog, stream.response.headers["x-request-id"])
        assert (line["status"], line["completion_tokens"]) == expected
    failed.close()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_continuous_usage_counts_each_choice_in_each_of_its_chunks(real, path):
    asked = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    asked |= {"n": 2, "seed": 1, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(real.ask(path, asked | {"stream": True, "stream_options": options})[1])
    prompt, counts = len(chunks[-1]["choices"][0]["prompt_token_ids"]), [0, 0]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        counts[choice["index"]] += len(choice.get("token_ids", []))
        count = counts[choice["index"]]
        assert chunk["usage"] == {
            "prompt_tokens": prompt,
            "completion_tokens": count,
            "total_tokens": prompt + count,
        }
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], prompt + 24)


def test_the_fingerprint_is_that_of_the_weights_that_answered(plain):
    def update_between_two_choices():
        eventually(lambda: len(plain.driver.open) == 2)
        for name, generation in zip(("old", "new"), plain.driver.open, strict=True):
            plain.driver.become(fingerprint=name)
            plain.driver.say(generation, "Hi<eos>")

    stream = plain.chat(n=2, stream=True, stream_options={"include_usage": True})
    update_between_two_choices()
    assert [chunk.system_fingerprint for chunk in stream] == ["old", "old", "new", "new", None]
    with ThreadPoolExecutor() as pool:
        mixed = pool.submit(plain.chat, n=2)
        update_between_two_choices()
        assert mixed.result().system_fingerprint is None
    plain.driver.script = "Hi<eos>"
    assert plain.chat(n=2).system_fingerprint == plain.complete("a").system_fingerprint == "new"


def test_tokenize_and_detokenize_agree_with_transformers(plain):
    oracle = AutoTokenizer.from_pretrained(GEMMA)
    text, limit = "A  🙂 b<turn|>\n", plain.driver.plan().max_seq_len
    bare = oracle.encode(text, add_special_tokens=False)
    ids = [oracle.bos_token_id, *bare]
    assert plain.ask("/tokenize", {"prompt": text, "return_token_strs": True}) == (
        200,
        {"count": len(ids), "max_model_len": limit, "tokens": ids}
        | {"token_strs": oracle.convert_ids_to_tokens(ids)},
    )
    assert (
        plain.ask("/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"] == bare
    )
    assert plain.ask("/tokenize", {"prompt": "", "add_special_tokens": False})[1]["count"] == 0
    assert plain.ask("/detokenize", {"tokens": ids}) == (200, {"prompt": f"<bos>{text}"})

    chat = [*HELLO, {"role": "assistant", "content": "Well,"}]
    for ours, theirs in [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ]:
        expected = oracle.apply_chat_template(chat, return_dict=False, **theirs)
        assert plain.ask("/tokenize", {"messages": chat} | ours)[1]["tokens"] == expected
    assert not plain.driver.requests


def test_tokenize_counts_a_prompt_that_is_too_long_to_run(plain):
    text = "a " * plain.driver.plan().max_seq_len * 2
    chat = {"messages": [{"role": "user", "content": text}]}
    for path, body in [(COMPLETIONS, {"prompt": text}), (CHAT, chat)]:
        _, answer = plain.ask("/tokenize", body)
        assert answer["count"] > answer["max_model_len"]
        error = plain.ask(path, body)[1]["error"]
        assert error["code"] == "context_length_exceeded"
        assert f"has {answer['count']} tokens" in error["message"]


def test_the_tokenizers_routes_refuse_bad_bodies_by_name(plain):
    for path, body, status, param in [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, 400, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, 400, None),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "return_token_strs": 1}, 400, "return_token_strs"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"prompt": "a" * 70000}, 413, None),
        ("/detokenize", {"tokens": [5], "other": 1}, 400, "other"),
        *[("/detokenize", {"tokens": [bad]}, 400, "tokens") for bad in (-1, 99999, 10**30, True)],
    ]:
        answer = plain.ask(path, body)
        assert (answer[0], answer[1]["error"]["param"]) == (status, param), answer
    eventually(lambda: not plain.metrics()["choices_open"])

"""Fields, keys, limits and clients that misbehave, with a scripted driver."""

import contextlib
import functools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tokenizers import Tokenizer

from dist_specdec import EngineError, QueueFullError
from dist_specdec.config.request import make_request
from dist_specdec.server import handler, service
from dist_specdec.server.lifecycle import listen
from dist_specdec.server.model import ServedModel
from dist_specdec.server.options import KEY_VARIABLE, ServerOptions
from dist_specdec.text.grammar import Grammars
from tests.runtime.faults import eventually
from tests.server.servers import (
    CHAT,
    COMPLETIONS,
    HELLO,
    KEY,
    MODEL,
    events,
    scripted,
    tool_tokenizer,
)
from tests.text.test_stream import byte_fallback_that_strips_a_leading_space

pytestmark = pytest.mark.timeout(60)

DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(70), {})
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
REFUSED = [
    (CHAT, {"logit_bias": {"five": 1}}, "logit_bias"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"reasoning_effort": "much"}, "reasoning_effort"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"temprature": 0}, "temprature"),
    (CHAT, {"raw": True}, "raw"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"n": 17}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"stream": "yes"}, "stream"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": ["user"], "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [IMAGE]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, None),
    (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "response_format"),
    (CHAT, {"stream_options": {"include_usage": "false"}}, "stream_options.include_usage"),
    (CHAT, {"json_schema": DEEP}, "json_schema"),
    (CHAT, {"echo": True}, "echo"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "."}, "suffix"),
    (COMPLETIONS, {"tools": []}, "tools"),
    (COMPLETIONS, {"prompt": ["a"] * 65}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
    (COMPLETIONS, {"prompt": [[2], [99999]]}, None),
    (COMPLETIONS, {"prompt": []}, None),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 11}, None),  # more than the queue ever holds
]


def body_for(path, **fields):
    return ({"messages": HELLO} if path == CHAT else {"prompt": "Hello"}) | fields


def code(answer):
    status, body = answer
    assert set(body["error"]) == {"message", "type", "param", "code"}
    return status, body["error"]["code"]


def test_a_field_that_is_wrong_or_would_change_the_answer_is_refused_by_name(plain):
    for path, fields, param in REFUSED:
        status, body = plain.ask(path, body_for(path, **fields))
        assert (status, body["error"]["param"]) == (400, param), body
    assert not plain.driver.requests


def test_harmless_fields_and_neutral_values_leave_openais_defaults(plain):
    plain.driver.script = "Hi<eos>"
    quiet = {"user": "me", "metadata": {"a": "b"}, "store": False, "logit_bias": {}, "stop": ""}
    quiet |= {"audio": None, "seed": None, "echo": False, "response_format": {"type": "text"}}
    quiet["response_format"]["json_schema"] = None
    for path in (CHAT, COMPLETIONS):
        assert plain.ask(path, body_for(path, **quiet))[0] == 200
    chat, completion = (request.params for request in plain.driver.requests)
    assert (chat.temperature, chat.max_tokens) == (1, plain.driver.plan().max_seq_len)
    assert (completion.temperature, completion.max_tokens) == (1, 16)


def test_bad_bodies_and_routes_get_openais_errors(plain):
    for body in (b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 60000):
        assert code(plain.ask(CHAT, body)) == (400, "invalid_json")
    assert code(plain.ask(CHAT, body_for(CHAT, model="other"))) == (404, "model_not_found")
    assert code(plain.ask("/v1/models/other")) == (404, "model_not_found")
    assert code(plain.ask(COMPLETIONS, {"prompt": [5] * 9000})) == (400, "context_length_exceeded")
    assert (code(plain.ask("/v1/embeddings", {})), code(plain.ask(CHAT))) == (
        (404, None),
        (405, None),
    )


def test_every_route_but_the_probes_needs_the_key(plain):
    posts = [(path, {}) for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize")]
    for key in (None, "wrong", KEY[:-1], "é"):
        for path, body in [*posts, ("/v1/models", None), ("/metrics", None)]:
            assert code(plain.ask(path, body, key)) == (401, "invalid_api_key")
    assert plain.health() == "ready"


@pytest.mark.parametrize(("key", "warns"), [(None, True), (KEY, False)])
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog, key, warns):
    listen(ServerOptions(port=0), key).close()
    assert not caplog.text
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 8000))
    listen(ServerOptions(port=0), key).close()
    assert (KEY_VARIABLE in caplog.text) == warns


@pytest.mark.parametrize(
    "framing",
    [
        b"content-length: 65537\r\n\r\n",
        b"transfer-encoding: chunked\r\n\r\n10001\r\n" + bytes(65537),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversized_body_is_refused_before_it_ends(plain, framing):
    with raw(plain, framing) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def raw(client, rest):
    """A connection with a small window, which has sent a request's first headers and `rest`."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", client.port))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: here\r\nauthorization: Bearer {KEY}\r\n"
    connection.sendall(head.encode() + rest)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_a_disconnect_cancels_what_fills_it(plain, stream):
    with contextlib.closing(plain.send(CHAT, body_for(CHAT, n=16, stream=stream))):
        eventually(lambda: len(plain.driver.open) == 16)
        with pytest.raises(openai.RateLimitError) as caught:
            plain.chat(n=5)
        assert caught.value.response.headers["retry-after"] == "1"
    eventually(lambda: not plain.driver.open)
    eventually(lambda: plain.metrics().get(("choices_total", "cancelled")) == 16)
    plain.driver.script = "Hi<eos>"
    assert len(plain.chat(n=16).choices) == 16


def test_when_the_engine_refuses_one_choice_the_others_are_cancelled(plain, monkeypatch):
    submit = plain.driver.submit

    def two_at_most(request, deliver):
        if len(plain.driver.open) == 2:
            raise QueueFullError("other clients have filled the queue")
        return submit(request, deliver)

    monkeypatch.setattr(plain.driver, "submit", two_at_most)
    assert code(plain.ask(CHAT, body_for(CHAT, n=3, stream=True))) == (429, "queue_full")
    assert (len(plain.driver.generations), plain.driver.open) == (2, [])


def test_a_client_that_leaves_during_submission_is_cancelled_too(plain, monkeypatch):
    submit, entered, left = plain.driver.submit, threading.Event(), threading.Event()

    def slowly(request, deliver):
        entered.set()
        left.wait()
        return submit(request, deliver)

    monkeypatch.setattr(plain.driver, "submit", slowly)
    with contextlib.closing(plain.send(CHAT, body_for(CHAT, n=3))):
        entered.wait()
    eventually(lambda: plain.metrics().get(("responses_total", "499")))
    assert plain.metrics()["choices_open"] == 3  # until its thread is free
    left.set()
    eventually(lambda: not plain.metrics()["choices_open"])
    eventually(lambda: plain.metrics().get(("choices_total", "cancelled")))
    assert (len(plain.driver.generations), plain.driver.open) == (1, [])


def test_a_body_that_never_comes_and_a_reader_that_stops_are_dropped(plain, monkeypatch):
    monkeypatch.setattr(handler, "STALL_S", 0.3)
    monkeypatch.setattr(handler, "_SEND_ERROR_S", 0.1)
    with raw(plain, b"content-length: 9\r\n\r\n{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    body = json.dumps(body_for(CHAT, n=16, stream=True, logprobs=True, top_logprobs=20)).encode()
    with raw(plain, b"content-length: %d\r\n\r\n%b" % (len(body), body)):
        eventually(lambda: len(plain.driver.open) == 16)
        for generation in plain.driver.open * 100:  # 15 MB of chunks, more than sockets buffer
            plain.driver.say(generation, [400] * 8)
        eventually(lambda: not plain.driver.open)
        eventually(lambda: not plain.metrics()["choices_open"])


def test_an_engine_error_in_a_stream_is_raised_by_the_client(plain):
    stream = plain.chat(stream=True, n=2)
    first, second = plain.driver.open
    plain.driver.say(first, "Hi")
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Hi"]
    first.finish("error", EngineError("rank 1 died"))
    with pytest.raises(openai.APIError, match="rank 1 died") as caught:
        next(stream)
    assert (caught.value.type, second.finished) == ("server_error", True)


def test_a_schema_that_fails_midway_is_the_requests_fault(plain):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    endless["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    shared = Grammars(plain.driver.tokenizer, plain.driver.plan().target)
    grammar = shared.for_request(make_request("", {"json_schema": endless}), [shared.thought_end])
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(plain.ask, CHAT, body_for(CHAT, json_schema=endless))
        (generation,) = eventually(lambda: plain.driver.open)
        generation.grammar = grammar
        plain.driver.say(generation, '{"a": ')
        assert code(answer.result()) == (400, "invalid_value")
    assert answer.result()[1]["error"]["message"] == "json_schema failed: it allows no token"


@pytest.mark.parametrize(
    ("prompt", "script"),
    [("Is it?", "<|channel>thought\nHm.<channel|>true"), ("<|channel>a", "Hm.<channel|>true")],
)
def test_a_completion_with_a_schema_keeps_its_thought_out_of_the_text(plain, prompt, script):
    plain.driver.script, schema = script + "<eos>", {"json_schema": {"type": "boolean"}}
    for chunks in (
        [plain.complete(prompt, extra_body=schema)],
        list(plain.complete(prompt, extra_body=schema, stream=True)),
    ):
        parts = [chunk.choices[0] for chunk in chunks]
        assert "".join(part.text for part in parts) == "true"
        assert "".join(getattr(part, "reasoning_content", "") for part in parts) == "Hm."


def test_a_completion_keeps_the_space_that_llama_2s_decoder_drops(plan_with, tmp_path):
    tokenizer = byte_fallback_that_strips_a_leading_space()
    tokenizer.save(str(tool_tokenizer(tmp_path) / "tokenizer.json"))
    with scripted(plan_with(tokenizer_path=tmp_path)) as client:
        for text in (" the class", "the class", "  the"):
            client.driver.script = text + "<eos>"
            (choice,) = client.complete("Name", logprobs=0).choices
            assert (choice.text, choice.logprobs.text_offset[-1]) == (text, len(text))
        client.driver.script = None
        stream = client.complete("Name", stream=True)
        for text in (" the", " class"):
            client.driver.say(client.driver.open[0], text)
            assert next(stream).choices[0].text == text
        stream.close()


def test_a_client_that_offers_http_2_is_answered(plain):
    """As Java's does by default."""
    plain.driver.script, body = "Hi<eos>", json.dumps(body_for(CHAT)).encode()
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
    with raw(plain, offer + b"content-length: %d\r\n\r\n%b" % (len(body), body)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_bug_answers_500_and_logs_the_users_text_escaped(plain, monkeypatch, caplog):
    class Bug(Exception):
        def __repr__(self):
            return "line\nforged \x1b[0m"

    def broken(request, deliver):
        raise Bug

    monkeypatch.setattr(plain.driver, "submit", broken)
    assert code(plain.ask(CHAT, body_for(CHAT))) == (500, "internal_error")
    assert r"line\nforged \x1b[0m" in caplog.text


def test_logprobs_spell_parts_of_characters_in_bytes(plain):
    plain.driver.script = "a 🙂 b<eos>"
    entries = plain.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == plain.driver.script
    assert [top.logprob for top in entries[0].top_logprobs] == [-9999, -9999]
    (choice,) = plain.complete("Hello", logprobs=0).choices
    offsets = dict(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert (offsets["bytes:\\xf0"], offsets["<eos>"]) == (choice.text.index("🙂"), len(choice.text))


def test_the_official_client_gathers_a_stream_into_the_whole_answer(plain):
    plain.driver.script, asked = "a b<eos>", {"n": 2, "logprobs": True}
    with plain.api.chat.completions.stream(model=MODEL, messages=HELLO, **asked) as stream:
        gathered = stream.get_final_completion().choices
    for ours, whole in zip(gathered, plain.chat(**asked).choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert ours.logprobs.content == whole.logprobs.content


@pytest.mark.hub
def test_byte_level_tokens_have_their_bytes_too(plan_with, smol):
    text = "a  🙂\té\n\x7f\xad<|im_end|>"
    model = ServedModel(plan_with(target=smol), None)
    ids = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids
    assert b"".join(map(model.token_bytes, ids)).decode() == text


def test_health_names_what_is_wrong(plan_with, monkeypatch):
    with scripted(plan_with(), load=False) as client:
        assert client.health() == "loading"
        assert client.ask("/live", key=None) == (200, {"status": "alive"})
        assert code(client.ask(CHAT, body_for(CHAT))) == (503, "model_loading")
        client.server.load(lambda share: None)
        client.driver.become(state="recovering")
        assert (client.health(), client.metrics()["healthy"]) == ("recovering", 0)
        monkeypatch.setattr(service, "STATUS_S", 0.1)
        thawed = threading.Event()
        monkeypatch.setattr(client.driver, "status", thawed.wait)
        try:
            assert client.health() == "unreachable"
            assert client.ask("/live", key=None)[0] == 200
            assert "kv_usage_ratio" not in client.metrics()
        finally:
            thawed.set()


def test_requests_that_outlast_the_drain_end_in_an_error(plan_with):
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        with scripted(plan_with(), drain_timeout=0) as client:
            whole = pool.submit(client.ask, CHAT, body_for(CHAT))
            connection = client.send(CHAT, body_for(CHAT, stream=True))
            stream = stack.enter_context(contextlib.closing(connection)).getresponse()
            eventually(lambda: client.metrics()["choices_open"] == len(client.driver.open) == 2)
            client.server.stop()
            client.server.run()
        assert code(whole.result()) == (503, "shutting_down")
        assert events(stream.read().decode())[-1]["error"]["code"] == "shutting_down"
    assert not client.driver.open


def test_an_engine_that_fails_for_good_ends_the_server(plain):
    plain.driver.become(state="failed", error="max_restarts is used up")
    with pytest.raises(EngineError, match="max_restarts"):
        plain.server.run()

"""The server beside slow submissions, prompts far too long, and too many connections."""

import contextlib
import json
import socket
import subprocess
import sys
import threading

import pytest

from dist_specdec.text import length
from tests.runtime.faults import eventually
from tests.server.servers import CHAT, COMPLETIONS, HELLO, Client, scripted, tool_tokenizer

pytestmark = pytest.mark.timeout(120)

HUGE = "The quick brown fox. " * 150_000


def test_a_request_is_answered_while_many_submissions_are_stuck(plain, monkeypatch):
    submit, gate, stuck = plain.driver.submit, threading.Event(), []

    def gated(request, deliver):
        if request.params.regex:
            stuck.append(request)
            gate.wait()
        return submit(request, deliver)

    monkeypatch.setattr(plain.driver, "submit", gated)
    plain.driver.script = "Hi<eos>"
    with contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        for _ in range(12):
            stack.callback(plain.send(CHAT, {"messages": HELLO, "regex": "a"}).close)
        eventually(lambda: len(stuck) == 12)
        assert plain.chat().choices[0].message.content == "Hi"


def test_prompts_far_too_long_get_400_without_being_tokenized_whole(
    plan_with, tmp_path, monkeypatch
):
    lengths, tokenize = [], length.tokenize
    monkeypatch.setattr(
        length, "tokenize", lambda *given: lengths.append(len(given[1])) or tokenize(*given)
    )
    chat = {"messages": [{"role": "user", "content": HUGE}]}
    tools = [{"function": {"name": f"{number:0128}"}} for number in range(128)]
    folder = tool_tokenizer(tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text("{{ tools | tojson }}" + template.read_text())
    tools[0]["function"]["description"] = HUGE
    with scripted(plan_with(tokenizer_path=folder)) as client:
        for path, body in [
            (COMPLETIONS, {"prompt": HUGE}),
            (COMPLETIONS, {"prompt": ["a", HUGE], "add_special_tokens": False}),
            (CHAT, chat),
            (CHAT, {"messages": HELLO, "tools": tools}),
        ]:
            lengths.clear()
            status, answer = client.ask(path, body)
            assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
            assert max(lengths) <= 2**14 and sum(lengths) < len(HUGE) / 4


def test_tokenize_counts_a_text_however_far_it_is_beyond_the_context(plan_with):
    text = "7 " * 150_000
    with scripted(plan_with()) as client:
        ids = client.driver.ids(text)
        assert len(ids) > 50 * client.driver.plan().max_seq_len
        body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
        answer = client.ask("/tokenize", body)[1]
        assert (answer["tokens"], len(answer["token_strs"])) == (ids, len(ids))
        for body in [{"prompt": text}, {"messages": [{"role": "user", "content": text}]}]:
            assert client.ask("/tokenize", body)[1]["count"] == pytest.approx(len(ids), abs=50)


def test_long_texts_are_tokenized_in_turn_and_hold_up_no_other_request(plan_with, monkeypatch):
    gate, stuck, tokenize = threading.Event(), [], length.tokenize

    def gated(tokenizer, text):
        if text == "slow":
            stuck.append(text)
            gate.wait()
        return tokenize(tokenizer, text)

    def large(**fields):
        return json.dumps(fields) + " " * 300_000

    monkeypatch.setattr(length, "tokenize", gated)
    with scripted(plan_with()) as client, contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        client.driver.script = "Hi<eos>"
        for _ in range(4):
            stack.callback(client.send("/tokenize", large(prompt="slow")).close)
        eventually(lambda: stuck and client.metrics()["choices_open"] == 4)
        assert client.ask(COMPLETIONS, large(prompt="Hello"))[1]["choices"][0]["text"] == "Hi"
        assert client.ask("/tokenize", {"prompt": "Hello"})[0] == 200
        assert len(stuck) == 1


# For each line of its input it dials itself, as it would dial a driver, and prints its soft limit.
CRAMPED_SERVER = """
import resource, socket, sys
from dist_specdec.server.lifecycle import Server, base_url, listen
from dist_specdec.server.options import ServerOptions

resource.setrlimit(resource.RLIMIT_NOFILE, (32, 100))
options = ServerOptions(port=0)
with listen(options, None) as listener, Server(None, listener, options, None):
    print(base_url(listener), flush=True)
    for _ in sys.stdin:
        with socket.create_server(("127.0.0.1", 0)) as driver:
            links = [socket.create_connection(driver.getsockname()) for _ in range(8)]
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
"""


def test_at_the_limit_on_open_files_it_says_so_once_and_goes_on():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", CRAMPED_SERVER], text=True, **pipes) as process:
        client = Client(process.stdout.readline().strip())
        address = ("127.0.0.1", client.port)
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(socket.create_connection(address)) for _ in range(200)
            ]
            head, body = connections[-1].recv(4096).split(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 503")
            assert json.loads(body)["error"]["code"] == "too_many_connections"
            connections[50].sendall(b"GET /live HTTP/1.1\r\nhost: here\r\n\r\n")
            assert connections[50].recv(12) == b"HTTP/1.1 200"
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "100\n"

        def is_served():
            with contextlib.suppress(ConnectionError):
                return client.ask("/live")[0] == 200

        eventually(is_served)
        (line,) = process.communicate()[1].splitlines()
    assert "limit of 100 open files" in line

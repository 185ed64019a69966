"""Servers to test against: the real program, and one in this process around a scripted driver."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from urllib.parse import urlsplit

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.driver.generation import Generation
from dist_specdec.protocol import Outcome
from dist_specdec.results import Logprob, Status
from dist_specdec.server.lifecycle import Server, base_url, listen
from dist_specdec.server.options import KEY_VARIABLE, ServerOptions
from dist_specdec.text.stream import TextStream, special_ids
from dist_specdec.text.tokenizer import load_tokenizer
from tests.support import GEMMA

KEY, MODEL = "open-sesame", "tiny"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]

TOOL_TOKENS = {46: "<|tool>", 47: "<tool|>", 48: "<|tool_call>", 49: "<tool_call|>"}
TOOL_TOKENS |= {51: "<tool_response|>", 52: '<|"|>'}
# Gemma 4's marks in a layout of our own. RESULTS stands for one of the two ways to take results.
TOOL_TEMPLATE = """
{%- for tool in tools or [] %}<|tool>declaration:{{ tool.function.name }}<tool|>{% endfor %}
{%- for m in messages %}<|turn>{{ m.role }}:{{ m.reasoning_content }}
    {%- for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}
        {{- c.function.arguments.items() | list }}<tool_call|>
    {%- endfor %}RESULTS<turn|>
{%- endfor %}<|turn>model:{% if thinks_already %}<|channel>thought
{% endif %}"""
RESULTS = {
    "messages": "{% if m.role == 'tool' %}response:{{ m.name }}={% endif %}{{ m.content }}",
    "folded": "{% for r in m.tool_responses or [] %}response:{{ r.name }}={{ r.response }}"
    "{% endfor %}{{ m.content }}",
}


def tool_tokenizer(folder, results="messages"):
    """gemma4-tiny's tokenizer, with the tool tokens in the place of unused ones."""
    shutil.copyfile(GEMMA / "tokenizer_config.json", folder / "tokenizer_config.json")
    whole = json.loads((GEMMA / "tokenizer.json").read_text())
    vocab = whole["model"]["vocab"]
    for number, name in TOOL_TOKENS.items():
        vocab[name] = vocab.pop(f"<unused{number}>")
        whole["added_tokens"].append(whole["added_tokens"][0] | {"id": number, "content": name})
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE.replace("RESULTS", RESULTS[results]))
    return folder


class Client:
    """The official client as `api`, and plain HTTP for what it would not send."""

    def __init__(self, url):
        self.api = openai.OpenAI(
            base_url=url,
            api_key=KEY,
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.port = urlsplit(url).port

    def chat(self, messages=HELLO, **fields):
        return self.api.chat.completions.create(model=MODEL, messages=messages, **fields)

    def complete(self, prompt, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.api.completions.create(model=MODEL, prompt=prompt, **fields)

    def send(self, path, body=None, key=KEY, headers=()):
        """The open connection. A body that is an iterator goes in chunks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = dict(headers) | ({"authorization": f"Bearer {key}"} if key else {})
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, key=KEY):
        with contextlib.closing(self.send(path, body, key)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def health(self):
        status, body = self.ask("/health", key=None)
        assert (status == 200) == (body["status"] == "ready")
        return body["status"]

    def metrics(self):
        """Values by name without the prefix, or by name and label."""
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        named = [
            (s.name.removeprefix("dist_specdec_"), s.labels.values(), s.value) for s in samples
        ]
        return {(name, *labels) if labels else name: value for name, labels, value in named}


def events(text):
    """A stream's chunks, which must end as OpenAI's do."""
    *lines, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


@contextlib.contextmanager
def program(log, *arguments):
    """`dist-specdec serve`, once it is ready. Yields a client that also has the `process`."""
    words = [sys.executable, "-m", "dist_specdec", "serve", "--port=0", *map(str, arguments)]
    environment = os.environ | {KEY_VARIABLE: KEY}
    with (
        log.open("w") as errors,
        psutil.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            url = process.stdout.readline().decode().strip()
            assert url, log.read_text()
            client = Client(url)
            client.process, client.log = process, log
            yield client
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


class ScriptedDriver:
    """Says `script` at once. Without one, requests stay `open` for a test to `say`."""

    def __init__(self, plan):
        self._plan, self.script = plan, None
        self.tokenizer = load_tokenizer(Folder(plan.tokenizer_source)).tokenizer
        self.requests, self.generations = [], []
        self.current = Status("ready", [], 1.0, 0, 0, 0, 0.0, plan.max_seq_len, 1, None)

    @property
    def open(self):
        return [each for each in self.generations if not each.finished]

    def submit(self, request, deliver):
        def stamp(delta):
            deliver(replace(delta, fingerprint=self.current.fingerprint))

        special = special_ids(self.tokenizer)
        text = TextStream(self.tokenizer, special, request.params.stop, request.kept_tokens)
        generation = Generation(request, request.prompt, self._plan, text, stamp)
        self.requests.append(request)
        self.generations.append(generation)
        if self.script:
            self.say(generation, self.script)
        return lambda: generation.finished or generation.finish("cancelled")

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def say(self, generation, said):
        """One round, of text or of token ids."""
        tokens = self.ids(said) if isinstance(said, str) else said
        top = dict.fromkeys(range(300, 300 + (generation.sampling.logprobs or 0)), float("-inf"))
        outcome = Outcome(tokens[:-1], tokens, [Logprob(token, -1.0, top) for token in tokens])
        reason = generation.emit(outcome, len(tokens) - 1, True)
        generation.finish(reason) if reason else generation.report()

    def become(self, **changes):
        self.current = replace(self.current, **changes)

    def status(self):
        return replace(self.current, replicas=self.current.replicas or [self.current])

    def plan(self):
        return self._plan

    def wait_until_ready(self, timeout):
        return True


def scripted(plan, load=True, **options):
    """A context that yields a client of a server around a `ScriptedDriver`."""
    return in_process(ScriptedDriver(plan), load, **options)


@contextlib.contextmanager
def in_process(driver, load=True, **options):
    """Yields a client that also has the `driver` and the `server`."""
    defaults = {"port": 0, "served_model_name": MODEL, "stream_interval": 0}
    options = ServerOptions(**defaults | options)
    with listen(options, KEY) as listener, Server(driver, listener, options, KEY) as server:
        client = Client(base_url(listener))
        client.driver, client.server = driver, server
        if load:
            server.load(lambda share: None)
        with client.api:
            yield client

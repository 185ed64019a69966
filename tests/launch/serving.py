"""HTTP clients for servers on the lab's hosts, which the tests' own process cannot reach."""

import contextlib
import json
import re
import sys

from tests.launch.conftest import PROMPTS
from tests.launch.lab import wait_for

# Prints the status, and then the body as it comes.
_CLIENT = """
import sys, urllib.error, urllib.request
try:
    response = urllib.request.urlopen(sys.argv[1], *map(str.encode, sys.argv[2:]))
except urllib.error.HTTPError as refusal:
    response = refusal
print(response.status, flush=True)
for line in response:
    print(line.decode(), end="", flush=True)
"""
SAMPLED = 2  # the place in `PROMPTS`, and in `work.expected`, of what `Served.stream` asks


def send(host, url, body=None):
    """The running client, whose `out` grows."""
    data = [] if body is None else [json.dumps(body)]
    return host.start(sys.executable, "-S", "-c", _CLIENT, url, *data)


def answer(client):
    """A client's status and body, once it has ended."""
    status, _, body = client.ends().out.partition("\n")
    return int(status), body


def streamed_tokens(client):
    status, body = answer(client)
    *events, done = re.findall("^data: (.*)$", body, re.MULTILINE)
    chunks = [json.loads(event) for event in events]
    assert (status, done) == (200, "[DONE]") and not any("error" in each for each in chunks), body
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


@contextlib.contextmanager
def paused(processes):
    """With its ranks paused, a request stays open for as long as a test needs."""
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


class Served:
    """A `dist-specdec serve` on a host, whose `log` has said that it is serving."""

    def __init__(self, host, log):
        self._host = host
        self._root = re.search(r"Listening on (\S+)/v1\n", log)[1]

    def ask(self, path, body=None):
        status, text = answer(send(self._host, self._root + path, body))
        return status, json.loads(text)

    def health(self):
        return self.ask("/health")[1]

    def metrics(self):
        return answer(send(self._host, f"{self._root}/metrics"))[1]

    def until(self, condition):
        """Wait for a condition on the body of /health."""
        wait_for(lambda: condition(self.health()), lambda: str(self.health()), pause=0.5)

    def stream(self, **fields):
        """A client whose stream the server has accepted."""
        body = dict(PROMPTS[SAMPLED], stream=True, return_token_ids=True, **fields)
        body["prompt"] = body.pop("prompt_token_ids")
        client = send(self._host, f"{self._root}/v1/completions", body)
        return client.until(lambda: client.out.startswith("200\n"))

    def drains(self):
        """Wait for the drain to begin, and see that it refuses a new request."""
        self.until(lambda health: health["status"] == "draining")
        status, body = self.ask("/v1/completions", {"prompt": "Hi"})
        assert (status, body["error"]["code"]) == (503, "shutting_down")

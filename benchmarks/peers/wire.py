"""The worker's side of the protocol: JSON lines on stdin and stdout, standard library only.

Once loaded, a worker prints {"versions": {...}}. It then answers each `Request` with a `Reply`
until stdin closes. A scorer instead answers {"token_ids"} with {"logprobs"}, of all tokens but the
first.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Chain = int | Literal["auto"]


@dataclass(frozen=True)
class Request:
    """A prompt to decode greedily, until `max_tokens` or an EOS."""

    prompt_token_ids: list[int]
    max_tokens: int
    chain: Chain
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """An answer and its times. `decode_s` runs from the first token to the last."""

    token_ids: list[int]
    ttft_s: float
    decode_s: float


def parse_chain(text: str) -> Chain:
    return "auto" if text == "auto" else int(text)


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--target", required=True)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--chain", type=parse_chain, default=0, help="0 decodes plainly")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-seq-len", type=int, default=2048)
    parser.add_argument("--settings", type=json.loads, default={}, help="engine options, JSON")
    return parser.parse_args()


class Channel:
    """A worker's line to its caller. Create it before importing the engine."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._default_chain: Chain = options.chain
        # Engines and their children log to stdout, so replies take a private copy of it.
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def serve(self, generate: Callable[[Request], Reply], versions: dict[str, str]) -> None:
        self._send({"versions": versions})
        for line in sys.stdin:
            request = Request(**{"chain": self._default_chain} | json.loads(line))
            self._send(asdict(generate(request)))

    def serve_scores(
        self, score: Callable[[list[int]], list[float]], versions: dict[str, str]
    ) -> None:
        self._send({"versions": versions})
        for line in sys.stdin:
            self._send({"logprobs": score(json.loads(line)["token_ids"])})

    def _send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message), file=self._replies, flush=True)

"""How much slow schemas, slow chats and prompts far too long delay an ordinary request.

    python benchmarks/bystanders.py [more flags for dist-specdec serve]

It serves SmolLM2-135M on Ray, and sends four of each disturbing request at once. While any of them
is open, a bystander asks one question again and again. `delay` is the bystander's slowest answer,
less its median one when undisturbed. `memory` is the rise in the resident memory of the server and
all its processes. The clients are threads of this program, on the same machine. The row of an
ordinary schema shows what any four batch-mates cost.
"""

import contextlib
import http.client
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
from huggingface_hub import hf_hub_download

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_ONCE = 4
HEAD_START_S = 0.05  # for the disturbing requests to arrive first
SAMPLE_S = 0.05  # between looks at the memory
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
# Like Gemma 4's, it looks at every earlier message for each message. It shows only the last, so
# that a long chat is slow to render and quick to run.
TEMPLATE = (
    "{% for m in messages %}{% for earlier in messages[:loop.index0] %}"
    "{% if earlier.role == m.role %}{% endif %}{% endfor %}{% endfor %}"
    "<|im_start|>user\n{{ messages[-1].content }}<|im_end|>\n<|im_start|>assistant\n"
)


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]
    seconds: float


def chat(text: str, turns: int = 1, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}] * turns, "temperature": 0, **fields}


BYSTANDER = json.dumps(chat("Tell me a story.", max_tokens=24, ignore_eos=True, seed=0)).encode()


def disturbances() -> dict[str, tuple[str, dict[str, Any]]]:
    """The route and the body of each disturbing request, by name."""
    huge = ("The quick brown fox jumps over the lazy dog. " * 100_000)[: (4 << 20) - 200]
    two_multiples = {"type": "integer", "allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}
    one_multiple = {"type": "integer", "multipleOf": 262147}
    ordinary = {
        "type": "object",
        "properties": {"story": {"type": "string"}},
        "required": ["story"],
    }
    ambiguous = {
        "anyOf": [
            {
                "type": "object",
                "properties": {"story": {"type": "string", "maxLength": 200 + n}, f"k{n}": {}},
                "required": ["story"],
            }
            for n in range(300)
        ]
    }
    return {
        "4 MiB of text": (COMPLETIONS, {"prompt": huge}),
        "4 MiB in a chat": (CHAT, chat(huge)),
        "4 MiB to /tokenize": ("/tokenize", {"prompt": huge}),
        "4 MiB of token ids": (COMPLETIONS, {"prompt": [1234] * 690_000}),
        "an ordinary schema": (CHAT, chat("A story?", json_schema=ordinary, max_tokens=24)),
        "two large multipleOf": (CHAT, chat("A number?", json_schema=two_multiples, max_tokens=2)),
        "slow to compile": (CHAT, chat("A number?", json_schema=one_multiple, max_tokens=2)),
        "slow masks": (CHAT, chat("A story?", json_schema=ambiguous, max_tokens=24)),
        "slow to render": (CHAT, chat("Hello", turns=500, max_tokens=2)),
    }


@contextlib.contextmanager
def serving(flags: list[str]) -> Iterator[tuple[int, psutil.Process]]:
    """The port and the process of a server that is ready."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(TARGET, name), folder)
        Path(folder, "chat_template.jinja").write_text(TEMPLATE)
        command = [sys.executable, "-m", "dist_specdec", "serve", f"--target={TARGET}", "--port=0"]
        command += [f"--tokenizer-path={folder}", "--log-level=warning", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                port = urlsplit(server.stdout.readline().strip()).port
                if port is None:
                    sys.exit("the server did not start")
                yield port, psutil.Process(server.pid)
            finally:
                server.terminate()


def post(port: int, path: str, body: bytes) -> Answer:
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        return Answer(response.status, json.load(response), time.perf_counter() - began)


def resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure(port: int, server: psutil.Process, path: str, body: bytes) -> str:
    """One row of the table, but for its name."""
    alone = [post(port, CHAT, BYSTANDER) for _ in range(3)]
    processes = [server, *server.children(recursive=True)]
    memory = [resident_bytes(processes)]
    with ThreadPoolExecutor(AT_ONCE + 1) as pool:
        disturbing = [pool.submit(post, port, path, body) for _ in range(AT_ONCE)]

        def stand_by() -> list[Answer]:
            time.sleep(HEAD_START_S)
            answers = [post(port, CHAT, BYSTANDER)]
            while not all(each.done() for each in disturbing):
                answers.append(post(port, CHAT, BYSTANDER))
            return answers

        standing_by = pool.submit(stand_by)
        while wait([standing_by], SAMPLE_S).not_done:
            memory.append(resident_bytes(processes))
    beside = standing_by.result()
    usual = statistics.median(answer.seconds for answer in alone)
    delay = max(answer.seconds for answer in beside) - usual
    is_equal = all(answer.body.get("choices") == alone[0].body["choices"] for answer in beside)
    statuses = ",".join(sorted({str(each.result().status) for each in disturbing}))
    longest = max(each.result().seconds for each in disturbing)
    return (
        f"{usual:7.2f} s{delay:7.2f} s{'yes' if is_equal else 'NO':>7}{statuses:>8}"
        f"{longest:7.2f} s{(max(memory) - memory[0]) / 1e6:6.0f} MB"
    )


def main(flags: list[str]) -> None:
    with serving(flags) as (port, server):
        post(port, CHAT, BYSTANDER)
        print(f"{'':22}{'the bystander':^25}{'the four':^17}")
        print(f"{'':22}{'alone':>9}{'delay':>9}{'equal':>7}{'status':>8}{'took':>9}{'memory':>9}")
        for name, (path, body) in disturbances().items():
            print(f"{name:22}{measure(port, server, path, json.dumps(body).encode())}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

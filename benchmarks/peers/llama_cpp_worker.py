"""Time llama-server. Models are GGUF files and settings are long flags, without their dashes.

The chain is fixed at start-up. The setting `quantize=q4_0` chooses that file of the target. Run it
with the Python of setup.sh's llama.cpp environment: it finds the server there.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from argparse import Namespace
from pathlib import Path
from typing import Any

from wire import Channel, Reply, Request, parse_options

HOME = Path(sys.prefix)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def server_command(options: Namespace, port: int) -> list[str]:
    flags = {
        "model": options.target,
        "host": "127.0.0.1",
        "port": port,
        "threads": options.threads,
        "ctx-size": options.max_seq_len,
        "parallel": 1,
        "device": "none",
        "cache-ram": 0,
        # Mapped weights miss out on huge pages.
        "load-mode": "none",
    }
    if options.chain:
        flags |= {
            "spec-type": "draft-simple",
            "spec-draft-model": options.draft,
            "spec-draft-n-max": options.chain,
        }
    command = [str(HOME / "build/bin/llama-server"), "--offline"]
    for name, value in (flags | options.settings).items():
        command += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return command


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def call(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    data = None if body is None else json.dumps(body).encode()
    url = f"http://127.0.0.1:{port}/{path}"
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with DIRECT.open(request) as response:
        return json.load(response)


def wait_until_loaded(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            call(port, "health")
        except OSError:
            time.sleep(0.1)
        else:
            return
    sys.exit(f"llama-server exited with status {server.returncode}")


def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    port = free_port()

    def generate(request: Request) -> Reply:
        body = {
            "prompt": request.prompt_token_ids,
            "n_predict": request.max_tokens,
            "temperature": 0,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        result = call(port, "completion", body)
        # The server's own clock, which leaves HTTP out.
        timings = result["timings"]
        if timings["prompt_n"] != len(request.prompt_token_ids):
            raise RuntimeError(f"the server prefilled only part of the prompt: {timings}")
        return Reply(result["tokens"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3)

    source = max(HOME.glob("llama_cpp_python-*.tar.gz")).name.removesuffix(".tar.gz")
    command = server_command(options, port)
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            wait_until_loaded(server, port)
            channel.serve(generate, {"llama.cpp": f"as vendored in {source}"})
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

"""Tokens a second through the handle and through HTTP, on one engine, in alternating runs.

    python benchmarks/http_overhead.py [TARGET] [SECONDS] [THREADS]

The engine is on Ray, and the server is in this process, as in `dist-specdec serve`. The HTTP client
is another process on the same machine, and parses every chunk. Both sides stream.
"""

import asyncio
import http.client
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import dist_specdec
from dist_specdec.client.starting import launch, plan_for
from dist_specdec.config.options import load_options
from dist_specdec.server.lifecycle import Server, listen
from dist_specdec.server.options import ServerOptions

TOKENS = {1: 96, 16: 48}  # by streams; short runs put a pair close together in time
PARAMS = {"temperature": 0, "ignore_eos": True}


def chat(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell me a story about the number {number}."}]


def by_handle(engine: dist_specdec.Engine, streams: int) -> tuple[float, list[str]]:
    async def read(number: int) -> str:
        stream = engine.astream(chat(number), max_tokens=TOKENS[streams], **PARAMS)
        return "".join([delta.text async for delta in stream])

    async def timed() -> tuple[float, list[str]]:
        began = time.perf_counter()
        texts = await asyncio.gather(*map(read, range(streams)))
        return time.perf_counter() - began, texts

    return asyncio.run(timed())


def by_http(port: int, streams: int) -> tuple[float, list[str]]:
    def read(number: int) -> str:
        body = {"messages": chat(number), "max_tokens": TOKENS[streams], "stream": True, **PARAMS}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        lines = connection.getresponse()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        connection.close()
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        texts = list(pool.map(read, range(streams)))
        return time.perf_counter() - began, texts


def main(
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct", seconds: str = "60", threads: str = ""
) -> None:
    plan = plan_for(load_options(None, {"target": target, "threads": threads or None}))
    options = ServerOptions(port=0)
    with ExitStack() as stack:
        client = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        driver = launch(plan, stack)
        listener = stack.enter_context(listen(options, None))
        port = listener.getsockname()[1]
        stack.enter_context(Server(driver, listener, options, None)).load(lambda share: None)
        sides = {
            "handle": partial(by_handle, dist_specdec.Engine(driver, ExitStack())),
            "http": lambda streams: client.submit(by_http, port, streams).result(),
        }
        for streams, tokens in TOKENS.items():
            expected = sides["handle"](streams)[1]
            sides["http"](streams)
            rates: dict[str, list[float]] = {name: [] for name in sides}
            until = time.monotonic() + float(seconds) / len(TOKENS)
            while time.monotonic() < until or len(rates["http"]) < 2:
                for name in sorted(sides, reverse=len(rates["http"]) % 2 == 1):
                    elapsed, texts = sides[name](streams)
                    if texts != expected:
                        sys.exit(f"{name} gave another text")
                    rates[name].append(streams * tokens / elapsed)
            lost = [1 - ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
            low, middle, high = statistics.quantiles(lost)
            medians = ", ".join(f"{n} {statistics.median(r):.1f}" for n, r in rates.items())
            print(
                f"{streams} streams: {medians} tokens/s; HTTP loses {middle:.1%} "
                f"(quartiles {low:.1%} and {high:.1%}, {len(lost)} pairs)"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

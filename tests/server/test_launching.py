"""Mistakes on the command line, and the server under torchrun."""

import importlib.util
import logging
import socket
import tempfile
from pathlib import Path

import pytest

from dist_specdec.server.options import KEY_VARIABLE
from tests.cli.conftest import run  # noqa: F401  (a fixture)
from tests.launch.lab import Lab
from tests.launch.serving import paused, send, streamed_tokens
from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases

CASE = expected_cases(GEMMA_HEAD)[0]
ENGINE = [
    "--target",
    GEMMA,
    "--draft",
    GEMMA_HEAD,
    "--dtype=float32",
    "--device=cpu",
    "--threads=1",
]
BODY = {"prompt": CASE["prompt_ids"], "temperature": 0, "stream": True, "return_token_ids": True}


def test_mistakes_exit_2_before_anything_loads(run, monkeypatch):  # noqa: F811
    def error(*arguments):
        ended = run("serve", *arguments)
        assert ended.code == 2
        return ended.err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is taken" in error("--target=/missing", "--port", port)
    assert "'port' cannot be '70000'" in error("--target=/missing", "--port=70000")
    assert "'log_level' cannot be 'loud'" in error("--target=/missing", "--log-level=loud")
    assert "leave out --max-batch" in error("--attach=chat", "--max-batch=2")
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert f"{KEY_VARIABLE} is empty" in error("--target=/missing")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "uvicorn")
    assert "needs uvicorn; install this package's `serve` extra" in error("--target=/missing")


def test_the_log_level_is_set_before_anything_loads(run, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "dist_specdec")  # so that it is restored
    assert run("serve", "--target=/missing", "--port=0", "--log-level=WARNING").code == 2
    assert logging.getLogger("dist_specdec.server.access").getEffectiveLevel() == logging.WARNING


@pytest.fixture(scope="module")
def lab():
    with tempfile.TemporaryDirectory(prefix="lab", dir="/tmp") as at, Lab(Path(at)) as lab:
        yield lab


@pytest.mark.cluster
def test_under_torchrun_rank_0_serves_and_the_others_stay_for_the_drain(lab):
    """Rank 1 is paused until the drain has begun, so the answer's speed decides nothing."""
    with lab.tidied() as nothing_is_left:
        server = lab.n1.start(ROOT / "launch/torchrun", "--nproc-per-node=2", "serve", *ENGINE)
        server.until(lambda: server.out)
        assert server.out == "http://127.0.0.1:8000/v1\n"
        processes = lab.n1.processes()
        (launcher,) = (p for p, line in processes.items() if "runtime.torchrun" in line)
        (rank_1,) = (p for p in processes if p.environ().get("RANK") == "1")
        with paused([rank_1]):
            body = BODY | {"max_tokens": 100, "ignore_eos": True}
            client = send(lab.n1, f"{server.out.strip()}/completions", body)
            client.until(lambda: client.out.startswith("200\n"))
            launcher.terminate()
            server.until(lambda: "Draining: 1 open" in server.err)
        answer = streamed_tokens(client)
        assert (answer[: len(CASE["token_ids"])], len(answer)) == (CASE["token_ids"], 100)
        nothing_is_left()
        assert "error" not in server.err

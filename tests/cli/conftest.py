import logging
import signal
from collections import namedtuple

import pytest

from dist_specdec.cli.main import main
from tests.support import GEMMA, GEMMA_HEAD

Ended = namedtuple("Ended", ["code", "out", "err"])


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the program in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["dist-specdec", *map(str, words)])
        monkeypatch.setattr(logging.getLogger("dist_specdec"), "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def cli(run):
    """Runs a command on gemma4-tiny with its head in fp32."""
    engine = ["--target", GEMMA, "--draft", GEMMA_HEAD, "--runtime", "local", "--dtype", "float32"]
    return lambda command, *arguments: run(command, *engine, *arguments)

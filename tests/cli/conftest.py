import logging
import signal
from types import SimpleNamespace

import pytest

from dist_specdec.cli.main import main
from tests.support import GEMMA, GEMMA_HEAD


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, on gemma4-tiny with its head in fp32."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(command, *arguments):
        engine = ["--target", GEMMA, "--draft", GEMMA_HEAD, "--runtime", "local"]
        words = [command, *engine, "--dtype", "float32", *arguments]
        monkeypatch.setattr("sys.argv", ["dist-specdec", *map(str, words)])
        monkeypatch.setattr(logging.getLogger("dist_specdec"), "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return run

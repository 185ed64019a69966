import shlex
from types import SimpleNamespace

import pytest

from tests.support import native_library


@pytest.fixture
def compiler(tmp_path):
    """A `CC` that hands out this machine's built kernels at once, and counts its runs."""
    built = native_library()._name
    script, runs = tmp_path / "cc", tmp_path / "runs"
    runs.touch()
    script.write_text(
        f"#!/bin/sh\necho >>{shlex.quote(str(runs))}\n"
        f'for output; do :; done\ncp {shlex.quote(built)} "$output"\n'
    )
    script.chmod(0o755)
    return SimpleNamespace(command=shlex.quote(str(script)), runs=lambda: runs.stat().st_size)

import shlex
from types import SimpleNamespace

import pytest

from dist_specdec.kernels.native.build import Unavailable, load_library
from tests.support import skip_unless


@pytest.fixture
def compiler(tmp_path):
    """A `CC` that hands out this machine's built kernels at once, and counts its runs."""
    try:
        built = load_library()._name
    except Unavailable as reason:
        skip_unless(False, str(reason))
    script, runs = tmp_path / "cc", tmp_path / "runs"
    runs.touch()
    script.write_text(
        f"#!/bin/sh\necho >>{shlex.quote(str(runs))}\n"
        f'for output; do :; done\ncp {shlex.quote(built)} "$output"\n'
    )
    script.chmod(0o755)
    return SimpleNamespace(command=shlex.quote(str(script)), runs=lambda: runs.stat().st_size)

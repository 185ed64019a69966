"""The main job on Ray at TP 2, for users whose accounts and tools are not the developer's."""

import json
import os
import pwd
import re
import sys

import pytest

from tests.hosts.namespaces import run_isolated
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

pytestmark = pytest.mark.cluster

CASE = expected_cases(GEMMA_HEAD)[1]
JOB = [
    *("-m", "dist_specdec", "generate", "--target", GEMMA, "--draft", GEMMA_HEAD, "--tp", 2),
    *("--dtype", "fp32", "--device", "cpu", "--kernels", "native", "--json"),
    *("--prompt", CASE["prompt"], "--max-tokens", CASE["max_tokens"]),
]
PERSONAL = re.compile(r"HOME|USER|LOGNAME|XDG_.*|RAY_.*|UV_.*")


@pytest.fixture
def environment(compiler, tmp_path):
    kept = {key: value for key, value in os.environ.items() if not PERSONAL.fullmatch(key)}
    (long := tmp_path / ("t" * 63)).mkdir()
    return kept | {"CC": compiler.command, "TMPDIR": str(long)}


@pytest.fixture
def stranger():
    """Runs a command as a user that has no passwd entry, and none of root's rights."""
    uid = min(set(range(40000, 50000)) - {entry.pw_uid for entry in pwd.getpwall()})
    return ["unshare", f"--map-user={uid}", f"--map-group={uid}"]


@pytest.mark.parametrize("home", ["read-only", "unreadable", "none"])
def test_it_runs_without_a_usable_home_and_with_a_long_tmpdir(
    home, environment, stranger, compiler, tmp_path
):
    (work := tmp_path / "work").mkdir()
    if home != "none":
        (tmp_path / "home").mkdir(mode=0o555 if home == "read-only" else 0)
        environment["HOME"] = str(tmp_path / "home")
    run = run_isolated([*stranger, sys.executable, *JOB], env=environment, cwd=work)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["token_ids"] == CASE["token_ids"]
    assert run.stderr.count("Compiling the CPU kernels") == compiler.runs() == 1
    assert list(work.iterdir()) == []


def test_under_uv_run_nothing_is_uploaded(environment, tmp_path):
    with open(tmp_path / "data.bin", "wb") as large:
        large.truncate(600 << 20)
    uv = [
        sys.executable,
        "-m",
        "uv",
        "run",
        "--offline",
        "--no-project",
        "--python",
        sys.executable,
    ]
    environment["HOME"] = str(tmp_path)
    run = run_isolated([*uv, "python", *JOB], env=environment, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["token_ids"] == CASE["token_ids"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --target locked", "cannot read config.json: [Errno 13] Permission denied"),
        ("plan --target ./locked/model", "is neither a checkpoint folder"),
        ("plan --target ~/model", "is neither a checkpoint folder"),
        ("bench --target m --prompts p --output locked/report.json", "cannot write locked/report"),
    ],
)
def test_a_folder_that_the_user_may_not_enter_is_one_line(arguments, message, stranger, tmp_path):
    (tmp_path / "locked").mkdir(mode=0)
    program = [*stranger, "env", f"HOME={tmp_path}/locked", sys.executable, "-m", "dist_specdec"]
    run = run_isolated([*program, *arguments.split()], cwd=tmp_path)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1) and message in run.stderr, run.stderr

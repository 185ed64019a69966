"""Results, reports and logs on a disk that is full."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from dist_specdec.cli.output_file import OutputFile
from tests.hosts.namespaces import run_isolated
from tests.support import GEMMA

PROGRAM = [sys.executable, "-m", "dist_specdec"]
ENGINE = ["--target", GEMMA, "--runtime", "local", "--device", "cpu", "--kernels", "torch"]
MARKS = [f"mark {index}" for index in range(4)]
# Resumes a copy of the file on a disk with two pages free, and adds the results that it lacks.
RESUME = f"""
import os, shutil, subprocess, sys
from pathlib import Path
from dist_specdec.cli.output_file import OutputFile

given, disk = map(Path, sys.argv[1:])
size = (given.stat().st_size // 4096 + 3) * 4096
subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={{size}}", "none", disk], check=True)
file = OutputFile(Path(shutil.copy(given, disk)), {MARKS})
for index in sorted({{0, 1, 2, 3}} - file.finished):
    file.append({{"index": index, "text": "new"}})
print(*os.listdir(disk))
shutil.copy(disk / given.name, given)
"""


def line(index, **fields):
    record = {"format": 1, "request": MARKS[index], "index": index, "text": "old" * 8000}
    return json.dumps(record | fields) + "\n"


def texts(path):
    records = map(json.loads, path.read_text().splitlines())
    return sorted((record["index"], record["text"][:3]) for record in records)


@pytest.mark.cluster
@pytest.mark.parametrize(
    "content",
    [
        line(0) + line(2) + line(1)[:99],
        line(0) + line(2)[:-1],
        line(0) + line(2) + line(1, error="a rank died"),
        line(0) + line(1, error="a rank died") + "\n" + line(0) + line(2) + line(3)[:99],
    ],
    ids=["torn", "no newline", "failed last", "failed between"],
)
def test_a_file_resumes_with_no_room_for_a_copy(content, tmp_path):
    (path := tmp_path / "out.jsonl").write_text(content)
    (disk := tmp_path / "disk").mkdir()
    run = run_isolated([sys.executable, "-c", RESUME, path, disk])
    assert (run.returncode, run.stdout) == (0, "out.jsonl\n"), run.stderr
    assert texts(path) == [(0, "old"), (1, "new"), (2, "old"), (3, "new")]
    with closing(OutputFile(path, MARKS)) as again:
        assert again.finished == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "content",
    [
        line(0) + " " * 99 + line(1, error="a rank died")[99:] + line(2),
        line(0) + line(2) + line(1)[:5] + "\0" * 99,
    ],
    ids=["half blanked", "zeros at the end"],
)
def test_a_write_that_was_cut_short_costs_no_result(content, tmp_path):
    (path := tmp_path / "out.jsonl").write_text(content)
    OutputFile(path, MARKS).close()
    assert path.read_text() == line(0) + line(2)


def test_copies_that_killed_runs_left_are_removed_and_nothing_else(tmp_path):
    others = ["out[1].jsonl", "out[1].jsonl.my.partial", "out1.jsonl.77.partial"]
    for name in [*others, "out[1].jsonl.77.partial"]:
        (tmp_path / name).write_text(line(0))
    OutputFile(tmp_path / others[0], MARKS).close()
    assert sorted(os.listdir(tmp_path)) == sorted(others)


def run_program(*arguments, full):
    with open("/dev/full", "w") as device:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, full: device}
        return subprocess.run([*PROGRAM, *map(str, arguments)], text=True, **streams)


@pytest.mark.parametrize(
    "arguments",
    [["-h"], ["plan", "--target", GEMMA], ["generate", *ENGINE, "--prompt", "Hi"]],
    ids=lambda arguments: arguments[0],
)
def test_a_full_stdout_is_one_line(arguments):
    run = run_program(*arguments, full="stdout")
    said = [line for line in run.stderr.splitlines() if not line.startswith("Loading")]
    assert said == ["error: cannot write to standard output: No space left on device"]
    assert run.returncode == 2


def test_a_full_log_costs_no_result():
    run = run_program("generate", *ENGINE, "--prompt=Hi", "--max-tokens=3", "--json", full="stderr")
    assert (run.returncode, len(json.loads(run.stdout)["token_ids"])) == (0, 3)

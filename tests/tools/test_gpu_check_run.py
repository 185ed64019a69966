"""How `gpu-check` runs its parts and reports on them, with checks that only follow a script."""

import json
import logging
import pickle
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from dist_specdec import notices
from dist_specdec.driver.speculation.collapse import CollapseWatch
from dist_specdec.tools.gpu_check import isolation, parts
from dist_specdec.tools.gpu_check.checks import run_check
from dist_specdec.tools.gpu_check.isolation import Part, Place, run_part
from dist_specdec.tools.gpu_check.report import anonymous
from dist_specdec.tools.gpu_check.run import run_parts
from tests.cli.conftest import run  # noqa: F401
from tests.tools.rehearsing import scripted

H100 = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, total_memory=85 << 30, multi_processor_count=132
)


@pytest.fixture
def gpu_check(run, monkeypatch, tmp_path):  # noqa: F811
    """Runs the command in a new folder, as if on a GPU, with these parts for its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H100)

    def gpu_check(given, *words):
        monkeypatch.setattr(parts, "all_parts", lambda gpus, timed: given)
        return run("gpu-check", *words)

    return gpu_check


def verdicts(findings):
    return [finding.verdict for finding in findings]


@pytest.mark.cluster
def test_a_crash_or_a_hang_spoils_only_its_own_part(gpu_check):
    ended = gpu_check(
        [
            Part("crashing", scripted("measure crash pass")),
            Part("hanging", scripted("hang pass"), deadline_s=0.5),
            Part("failing", scripted("fail warn measure")),
            Part("lacking", scripted("unlisted")),
            Part("too wide", scripted(), ranks=2, skipped="it needs 2 GPUs"),
        ]
    )
    report = json.loads(Path("gpu-check.json").read_text())
    assert (ended.code, report["format"], report["passed"]) == (1, 1, False)
    assert report["gpus"][0]["capability"] == "sm_90"
    assert report["versions"]["torch"] == torch.__version__
    expected = [
        ("crashing", "ok", None),
        ("crashing", "failed", "killed by signal 11"),
        ("crashing", "skipped", "an earlier check ended this part"),
        ("hanging", "failed", "no answer in"),
        ("hanging", "skipped", "an earlier check ended this part"),
        ("failing", "failed", "ValueError: no good in .../model.py"),
        ("failing", "failed", "The engine warned: Using NCCL"),
        ("failing", "ok", None),
        ("lacking", "skipped", "the package a_package_that_nobody_has is not installed"),
        ("too wide", "skipped", "it needs 2 GPUs"),
    ]
    for check, (part, verdict, error) in zip(report["checks"], expected, strict=True):
        assert (check["part"], check["verdict"]) == (part, verdict)
        assert error in check["error"] if error else check["error"] is None
    pids = {timing["pid"] for timing in report["timings"]}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert "FAILED  hanging: check 0" in ended.out and "round_ms 2.5" in ended.out
    assert ended.out.endswith("2 passed, 4 failed, 4 skipped.\n")
    assert "Running hanging" in ended.err and "Running" not in ended.out


@pytest.mark.cluster
def test_a_run_without_failures_exits_0(gpu_check):
    assert gpu_check([Part("sound", scripted("pass"))], "--report", "mine.json").code == 0
    assert json.loads(Path("mine.json").read_text())["passed"] is True


@pytest.mark.cluster
def test_an_interrupted_run_keeps_its_findings_and_only_results_reach_stdout(tmp_path, capfd):
    def interrupted():
        yield Part("first", scripted("chatter measure"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_parts(interrupted(), "cpu", tmp_path / "report.json", lambda _: None)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], len(report["checks"]), len(report["timings"])) == (None, 2, 1)
    out, err = capfd.readouterr()
    assert "banner" in err and "banner" not in out


@pytest.mark.cluster
def test_one_ranks_failure_counts_and_its_waiting_peer_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(isolation, "_GRACE_S", 2)
    part = Part("pair", scripted("pass fail hang pass", "pass pass fail pass"), ranks=2)
    findings = list(run_part(part, "cpu"))
    assert verdicts(findings) == ["ok", "failed", "failed", "skipped"]
    assert findings[1].error.startswith("Rank 0: ValueError")
    assert "Rank 0: no answer" in findings[2].error and "Rank 1: ValueError" in findings[2].error


@pytest.mark.parametrize("path", ["absent/report.json", ".", "file/report.json"])
def test_an_unwritable_report_is_refused_before_anything_runs(path, gpu_check):
    Path("file").touch()
    ended = gpu_check(None, "--report", path)
    assert (ended.code, ended.out) == (2, "") and f"cannot write {path}" in ended.err


def test_without_a_gpu_no_report_is_made_or_spoilt(gpu_check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("old.json").write_text("kept")
    for words in ((), ("--report", "old.json")):
        ended = gpu_check(None, *words)
        assert ended.code == 2 and "needs a CUDA GPU" in ended.err
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("old.json", "kept")]


def test_the_warnings_of_a_sound_run_fail_nothing(monkeypatch, caplog):
    def slow_with_a_random_drafter():
        with notices.announced_if_slow("Compiling"):
            while "Compiling" not in caplog.text:
                time.sleep(0.01)
        watch = CollapseWatch()
        for _ in range(100):
            watch.observe(10, hit=False)
        logging.getLogger("dist_specdec").info("News")

    monkeypatch.setattr(notices, "SLOW_S", 0)
    assert run_check(("", slow_with_a_random_drafter)).verdict == "ok"
    assert "collapsed" in caplog.text
    assert run_check(("", lambda: notices.warn_once("A file for gpu-check is odd"))).error


def test_a_module_that_an_installed_package_lacks_is_a_failure():
    assert run_check(("", lambda: __import__("torch.no_such_module"))).verdict == "failed"


def test_errors_lose_their_folders_hosts_and_users(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "node7.lab.example.org")
    text = (
        "NCCL 2.28.9 on node7.lab.example.org (node7, 10.1.2.3:29500): 3/4 adapters; see "
        "'/home/Ada Byron/.triton/cache/k.cubin', /scratch/grant9/run.log and torchinductor_ada"
    )
    assert anonymous(text) == (
        "NCCL 2.28.9 on <host> (<host>, <address>:29500): 3/4 adapters; see "
        "'.../k.cubin', .../run.log and torchinductor_<user>"
    )


@pytest.mark.parametrize(
    ("gpus", "degrees"),
    [(1, []), (2, [2] * 4), (3, [2] * 4 + [3]), (8, [2] * 4 + [8]), (16, [2] * 4 + [8])],
)
def test_tp_2_and_the_largest_degree_run(gpus, degrees):
    running = [part for part in parts.all_parts(gpus, timed=False) if not part.skipped]
    assert [part.ranks for part in running if part.ranks > 1] == degrees


def test_timings_come_first_and_every_part_can_go_to_a_process(tmp_path):
    every = pickle.loads(pickle.dumps(parts.all_parts(8, timed=True)))
    assert [part.name for part in every[2:]] == [part.name for part in parts.all_parts(8, False)]
    for part in parts.kernel_parts():
        assert list(part.cases(Place("cpu", 0, tmp_path)))

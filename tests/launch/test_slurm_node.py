"""What the sbatch scripts prepare on each node: warnings about resources, and Triton's cache."""

import os
import subprocess
import sys
import tempfile

import pytest

from dist_specdec.runtime.slurm_node import cpu_warning, memory_warning, triton_cache


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize(
    ("gpus", "cpus", "remedy"), [("", 1, None), (8, 10, None), (8, 9, 10), (4, 4, 6)]
)
def test_a_job_needs_two_more_cpus_than_gpus(gpus, cpus, remedy, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", str(gpus))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(cpus))
    warning = cpu_warning()
    assert f"--cpus-per-task {remedy} " in warning if remedy else warning is None


@pytest.mark.parametrize(
    ("job", "warns"),
    [
        ({}, False),
        ({"MEM_PER_NODE": 24576}, False),
        ({"MEM_PER_NODE": 24000}, True),
        ({"MEM_PER_CPU": 4096}, False),
        ({"MEM_PER_CPU": 2048}, True),
        ({"MEM_PER_GPU": 4096}, True),
        ({"MEM_PER_NODE": 1024, "GPUS_ON_NODE": ""}, False),
    ],
)
def test_a_job_with_gpus_and_little_memory_is_warned(job, warns, monkeypatch):
    limits = dict.fromkeys(["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"], "")
    for name, value in (limits | {"GPUS_ON_NODE": 4, "CPUS_ON_NODE": 6} | job).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    warning = memory_warning()
    assert "--mem 24G " in warning if warns else warning is None


def test_the_warning_stays_out_of_the_folders_name(tmp_path):
    job = {"SLURM_GPUS_ON_NODE": "8", "SLURM_CPUS_ON_NODE": "4", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "dist_specdec.runtime.slurm_node"]
    ended = subprocess.run(
        command, env=os.environ | job, capture_output=True, text=True, check=True
    )
    assert ended.stdout == f"{triton_cache()}\n"
    assert ended.stderr.startswith("warning: the job has 8 GPUs but only 4 CPUs")


@pytest.mark.parametrize("name", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_a_cache_that_the_user_chose_is_kept(name, monkeypatch, tmp_path):
    knobs = pytest.importorskip("triton.knobs")
    monkeypatch.setenv(name, str(tmp_path / "mine"))
    assert str(triton_cache()) == knobs.cache.dir


@pytest.mark.parametrize("fault", ["open to all", "a link", "another user's"])
def test_a_cache_that_others_could_have_filled_is_not_used(fault, monkeypatch, tmp_path):
    usual = triton_cache()
    if fault == "open to all":
        usual.chmod(0o777)
    elif fault == "a link":
        usual.symlink_to(usual.rename(tmp_path / "elsewhere"))
    else:
        mine, other = os.getuid(), os.getuid() + 1
        usual = usual.rename(usual.with_name(usual.name.replace(f"-{mine}-", f"-{other}-", 1)))
        monkeypatch.setattr(os, "getuid", lambda: other)
    fresh = triton_cache()
    assert fresh != usual and fresh.parent == tmp_path and fresh.stat().st_mode & 0o777 == 0o700

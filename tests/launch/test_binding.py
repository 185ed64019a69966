"""What a launched process picks for itself: its device, its threads, its port and its python."""

import shutil
import socket
import subprocess

import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.parallel.rendezvous import host_store
from dist_specdec.rank.loading import choose_device
from dist_specdec.runtime.host import default_threads
from tests.support import ROOT


@pytest.fixture
def show_gpus(monkeypatch):
    """Pretends that so many are visible. Returns the list of devices that get bound."""

    def show(count):
        bound = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", bound.append)
        return bound

    return show


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_local_rank_3_binds_its_own_gpu_whether_it_sees_one_or_all(show_gpus, visible, index):
    bound = show_gpus(visible)
    assert [choose_device("auto", local_rank=3)] == bound == [torch.device("cuda", index)]


def test_more_ranks_than_gpus_are_refused(show_gpus):
    show_gpus(2)
    with pytest.raises(ConfigError, match="local rank 3 needs a GPU, but this node shows 2"):
        choose_device("cuda", local_rank=3)


def test_threads_keep_to_the_cpus_that_slurm_granted(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    assert default_threads(ranks=2) == 4


def test_a_rendezvous_port_is_never_free_between_its_choice_and_its_use(monkeypatch):
    def late_store(host, port, master_listen_fd, **_):
        with socket.socket(fileno=master_listen_fd), pytest.raises(OSError, match="in use"):
            socket.create_server((host, port))
        return port

    monkeypatch.setattr("torch.distributed.TCPStore", late_store)
    store, (_, port) = host_store("127.0.0.1")
    assert store == port


@pytest.mark.parametrize("script", ["launch/ray-job", "launch/torchrun", "slurm/one-node.sbatch"])
def test_scripts_prefer_the_checkouts_environment(tmp_path, script):
    (tmp_path / script).parent.mkdir()
    shutil.copy(ROOT / script, tmp_path / script)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\nexit 42\n")
    python.chmod(0o755)
    assert subprocess.run(["bash", script, "generate"], cwd=tmp_path).returncode == 42

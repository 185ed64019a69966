"""Cached files that are damaged, and homes in which none can be kept."""

import errno
import os
import subprocess
import sys
import tempfile
import threading

import pytest
import torch

from dist_specdec import CheckpointError, folders, notices
from dist_specdec.checkpoint import hub, pickled
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.kernels.native.build import Unavailable, load_library
from tests.hosts.namespaces import run_isolated
from tests.support import SMOL, skip_unless

UNWRITABLE = "/proc/self/home"  # even for root
load = load_library.__wrapped__


@pytest.fixture
def cache(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler.command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "dist-specdec"


@pytest.fixture
def spare_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", UNWRITABLE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"dist-specdec-{os.getuid()}"


def test_only_the_first_start_compiles_and_it_says_so(cache, compiler, caplog):
    load(), load()
    assert compiler.runs() == 1
    assert caplog.messages == [f"Compiling the CPU kernels into {cache}; later starts skip this"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:9000],
        lambda whole: whole[:9000].ljust(len(whole), b"\0"),
    ],
    ids=["empty", "cut short", "zeroed"],
)
def test_a_damaged_kernel_library_is_rebuilt(damage, cache, compiler):
    load()
    (library,) = cache.glob("*.so")
    whole = library.read_bytes()
    library.unlink()  # this process has it mapped
    library.write_bytes(damage(whole))
    assert load().run
    assert (compiler.runs(), library.read_bytes()) == (2, whole)
    assert {path.name for path in cache.iterdir()} == {library.name, "build.lock"}


def test_a_cache_that_cannot_be_written_still_serves_what_it_has(cache, compiler, monkeypatch):
    load()
    monkeypatch.setattr(folders, "is_writable", lambda _: False)
    assert load()._name.startswith(str(cache)) and compiler.runs() == 1


def test_without_a_home_the_kernels_go_to_a_private_folder(compiler, spare_cache, monkeypatch):
    monkeypatch.setenv("CC", compiler.command)
    assert load()._name.startswith(str(spare_cache))
    assert spare_cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["open to all", "a link"])
def test_no_code_is_loaded_from_a_folder_that_others_could_fill(kind, compiler, spare_cache):
    if kind == "a link":
        spare_cache.symlink_to(spare_cache.parent)
    else:
        spare_cache.mkdir()
        spare_cache.chmod(0o777)
    with pytest.raises(Unavailable, match="open to another user; set XDG_CACHE_HOME"):
        load()


def test_a_damaged_copy_of_a_pickle_is_converted_again(spare_cache, tmp_path):
    torch.save({"ids": torch.arange(500)}, tmp_path / "pytorch_model.bin")
    copy = pickled.converted([tmp_path / "pytorch_model.bin"], "model.safetensors")
    assert copy.is_relative_to(spare_cache)
    os.truncate(copy, 1000)
    assert pickled.converted([tmp_path / "pytorch_model.bin"], "model.safetensors") == copy
    assert TensorFile(copy).integers("ids").tolist() == list(range(500))


@pytest.mark.hub
def test_without_a_home_a_hub_model_is_downloaded_elsewhere(tmp_path):
    skip_unless(not os.environ.get("HF_HUB_OFFLINE"), "needs the hub")
    chosen = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
    environment = {key: value for key, value in os.environ.items() if key not in chosen}
    run = subprocess.run(
        [sys.executable, "-m", "dist_specdec", "plan", "--target", SMOL],
        env=environment | {"HOME": UNWRITABLE, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "set HF_HOME" in run.stderr, run.stderr
    assert list(tmp_path.glob("dist-specdec-*/hub/*/snapshots/*/config.json"))


@pytest.mark.parametrize("chosen", ["relative/hub", UNWRITABLE])
def test_a_hub_cache_that_the_user_chose_is_never_replaced(chosen, monkeypatch):
    def full(*_, **settings):
        assert "cache_dir" not in settings
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("HF_HUB_CACHE", chosen)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", chosen)
    monkeypatch.setattr(hub, "snapshot_download", full)
    with pytest.raises(CheckpointError, match=r"cannot store .* set HF_HOME.* No space left"):
        hub.Snapshot(SMOL, None, ["config.json"])


@pytest.mark.cluster
@pytest.mark.parametrize("mounted", ["size=48k", "noexec"])
def test_a_cache_that_could_not_serve_a_library_is_passed_over(mounted, cache, tmp_path):
    cache.mkdir()
    mount = ["sh", "-ec", f'mount -t tmpfs -o {mounted} none "$0"; exec "$@"', cache]
    code = "from dist_specdec.kernels.native.build import *; print(load_library()._name)"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    run = run_isolated([*mount, sys.executable, "-c", code], env=environment)
    assert run.stdout.startswith(str(tmp_path / "dist-specdec-")), run.stderr


def test_a_wait_is_announced_only_once_it_is_long(monkeypatch):
    said, heard = [], threading.Event()
    monkeypatch.setattr(notices.log, "warning", lambda _, text: (said.append(text), heard.set()))
    with notices.announced_if_slow("quick"):
        pass
    monkeypatch.setattr(notices, "SLOW_S", 0)
    with notices.announced_if_slow("slow"):
        assert heard.wait(60)
    assert said == ["slow"]


def test_a_pickle_saved_over_with_its_old_modification_time_is_converted_again(
    spare_cache, tmp_path
):
    file = tmp_path / "pytorch_model.bin"
    for first in (0, 1):
        torch.save({"ids": torch.arange(first, first + 500)}, file)
        os.utime(file, ns=(0, 0))
        copy = pickled.converted([file], "model.safetensors")
        assert TensorFile(copy).integers("ids")[0] == first

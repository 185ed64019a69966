import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import dist_specdec
from dist_specdec.config.options import Options
from dist_specdec.kernels import selection
from dist_specdec.kernels.native.build import load_library
from tests.builders import local
from tests.support import GEMMA, GEMMA_HEAD, expected_cases, skip_unless


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selection, "load_library", load_library.__wrapped__)


def test_without_a_compiler_the_engine_says_so_and_runs_on_torch(no_compiler, caplog):
    case = expected_cases(GEMMA_HEAD)[0]
    with local(GEMMA) as engine:
        assert engine.status().ranks[0].kernels == "torch"
        result = engine.generate(case["prompt_ids"], max_tokens=case["max_tokens"])
    assert result.token_ids == case["token_ids"]
    assert "slower torch kernels" in caplog.text


def test_the_callers_default_dtype_changes_nothing():
    def run():
        with local(GEMMA, draft=GEMMA_HEAD, chain=2) as engine:
            params = {"temperature": 1, "seed": 1, "frequency_penalty": 1, "logprobs": 3}
            return engine.generate("A class " * 60, max_tokens=20, **params).logprobs

    expected = run()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert run() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_asking_for_native_kernels_without_a_compiler_is_an_error(no_compiler):
    with pytest.raises(dist_specdec.ConfigError, match="native kernels cannot be used"):
        local(GEMMA, kernels="native")


@pytest.fixture
def choose_for_gpu(monkeypatch, tmp_path):
    """Choosing touches no GPU, beyond asking for its generation."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    import_module("dist_specdec.kernels.triton.backend")
    (tmp_path / "Python.h").touch()  # nothing is compiled, so the machine needs no tools
    monkeypatch.setattr(selection.sysconfig, "get_path", lambda *names: str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)

    def choose(kernels="auto", capability=(9, 0), head_dim=512, latent=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        shape = SimpleNamespace(layers=[SimpleNamespace(head_dim=head_dim, latent=latent)])
        options = Options(target="any", kernels=kernels)
        return selection.choose_kernels(options, shape, torch.device("cuda"), torch.bfloat16).name

    return choose


def test_a_gpu_gets_the_triton_kernels_unless_told_otherwise(choose_for_gpu):
    assert [choose_for_gpu(name) for name in ("auto", "torch")] == ["triton", "torch"]


@pytest.mark.parametrize(
    "cause", ["sm_75", "head sizes", "kv_lora_rank", "C compiler", "C headers", "imported"]
)
def test_a_gpu_that_triton_cannot_serve_says_why(choose_for_gpu, monkeypatch, caplog, cause):
    machine = {
        "sm_75": {"capability": (7, 5)},
        "head sizes": {"head_dim": 1024},
        "kv_lora_rank": {"latent": SimpleNamespace(rank=1024)},
    }.get(cause, {})
    if cause == "C compiler":
        monkeypatch.setenv("CC", "/absent/cc")
    elif cause == "C headers":
        monkeypatch.setattr(selection.sysconfig, "get_path", lambda *names: "/absent")
    elif cause == "imported":
        monkeypatch.setitem(sys.modules, "dist_specdec.kernels.triton.backend", None)
    assert choose_for_gpu(**machine) == "torch" and cause in caplog.text
    with pytest.raises(dist_specdec.ConfigError, match=cause):
        choose_for_gpu("triton", **machine)


def test_without_a_home_triton_is_given_a_cache(choose_for_gpu, monkeypatch, tmp_path):
    home = {"HOME": "/proc/self/home", "XDG_CACHE_HOME": str(tmp_path), "CC": sys.executable}
    with mock.patch.dict(os.environ, home, clear=True):
        assert choose_for_gpu() == "triton"
        assert import_module("triton").knobs.cache.dir == str(tmp_path / "dist-specdec" / "triton")


def test_triton_on_a_cpu_needs_its_interpreter():
    skip_unless(find_spec("triton"), "Triton is not installed")
    with pytest.raises(dist_specdec.ConfigError, match="TRITON_INTERPRET=1"):
        local(GEMMA, kernels="triton", device="cpu")

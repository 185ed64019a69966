import pytest
import torch

import dist_specdec
from dist_specdec.kernels import selection
from dist_specdec.kernels.native.build import load_library
from tests.builders import local
from tests.support import GEMMA, GEMMA_HEAD, expected_cases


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

import json
import os
import subprocess
import sys

import pytest

from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases


@pytest.mark.cluster
def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
    ]
    subprocess.run([sys.executable, "-m", *install, ROOT], check=True)
    case = expected_cases(GEMMA_HEAD)[1]
    engine = ["--target", GEMMA, "--draft", GEMMA_HEAD, "--tp", "2", "--dtype", "float32"]
    request = ["--prompt", case["prompt"], "--max-tokens", str(case["max_tokens"]), "--json"]

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment)

    assert python("-c", "import dist_specdec; print(dist_specdec.__file__)").startswith(bytes(site))
    answer = python("-m", "dist_specdec", "generate", *engine, *request)
    assert json.loads(answer)["token_ids"] == case["token_ids"]
    native = "dist_specdec/kernels/native"
    assert {f.name for f in (ROOT / native).glob("*.[ch]")} <= set(os.listdir(site / native))

"""The Triton kernels' results, under Triton's interpreter.

TRITON_INTERPRET is read when a kernel is decorated, so this file runs itself in another process.
"""

import json
import os
import subprocess
import sys
import traceback
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from dist_specdec.gpu_check.kernels import cases
from tests.builders import local
from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases, skip_unless

CASES = dict(cases(torch.device("cpu"), full=False))


def crowded_attention():
    """Several spans a lane and rows in turns, which otherwise take thousands of keys."""
    from dist_specdec.kernels.triton import attention

    with patch.multiple(attention, BUSY=2, _SPAN=32, SCRATCH_BYTES=5000, _SPREAD=1):
        CASES["attend 32 wide, float32"]()
        CASES["attend 16 wide, float32"]()


def engine_reproduces_tokens_and_proposals():
    case = expected_cases(GEMMA_HEAD)[0]
    with local(GEMMA, draft=GEMMA_HEAD, chain=3, kernels="triton") as engine:
        assert engine.status().ranks[0].kernels == "triton"
        result = engine.generate(case["prompt_ids"], max_tokens=6, trace=True)
    assert result.token_ids == case["token_ids"][:6]
    assert result.trace[:2] == case["rounds"][:2]


CHECKS = CASES | {
    f.__name__: f for f in (crowded_attention, engine_reproduces_tokens_and_proposals)
}


@pytest.fixture(scope="module")
def failures():
    skip_unless(find_spec("triton"), "Triton is not installed")
    finished = subprocess.run(
        [sys.executable, "-m", "tests.kernels.test_triton_interpreted"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(finished.stdout)


@pytest.mark.parametrize("name", CHECKS)
def test_interpreted(failures, name):
    assert failures[name] is None, failures[name]


def failure(check):
    try:
        return check()
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    print(json.dumps({name: failure(check) for name, check in CHECKS.items()}))

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.launch.lab import Lab
from tests.support import GEMMA, GEMMA_HEAD, ROOT

PROMPTS = [
    {"prompt": "A function", "raw": True, "max_tokens": 16},
    {"prompt": "Why is the sky blue?", "max_tokens": 24},
    {"prompt_token_ids": [2, 388, 578], "max_tokens": 24, "temperature": 0.8, "seed": 7},
]


@dataclass
class Work:
    config: Path
    prompts: Path
    expected: list  # each prompt's tokens in a local run
    endless: Path  # the same prompts, more times over than any test waits for


@pytest.fixture(scope="session")
def lab():
    # Not tmp_path: the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="lab", dir="/tmp") as at, Lab(Path(at)) as lab:
        yield lab


@pytest.fixture
def nothing_is_left(lab):
    """Call it to assert that the test's processes end. Those that do not are killed afterwards."""
    with lab.tidied() as check:
        yield check


@pytest.fixture(scope="session")
def work(lab, gemma):
    """The config's paths are relative to the repository, where commands start."""
    config, prompts, endless = (lab.folder / n for n in ("a.yaml", "b.jsonl", "c.jsonl"))
    config.write_text(
        f"target: {GEMMA.relative_to(ROOT)}\ndraft: {GEMMA_HEAD.relative_to(ROOT)}\n"
        "chain: 3\ndtype: float32\ndevice: cpu\nthreads: 1\nkv_cache_memory: 32MiB\n"
    )
    lines = "".join(json.dumps(prompt) + "\n" for prompt in PROMPTS)
    prompts.write_text(lines)
    endless.write_text(lines * 5000)
    expected = [result.token_ids for result in gemma.generate_many(PROMPTS)]
    assert all(expected)
    return Work(config, prompts, expected, endless)

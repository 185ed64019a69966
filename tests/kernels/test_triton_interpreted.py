"""The Triton kernels' results, under Triton's interpreter.

TRITON_INTERPRET is read when a kernel is decorated, so this file runs itself in another process.
"""

import json
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch

from dist_specdec.rank.graphs import GraphPool
from dist_specdec.tools.gpu_check.kernels import experts
from dist_specdec.tools.gpu_check.kernels.cases import cases
from tests.builders import local, random_ids, random_llama
from tests.checkpoint import gptq_awq_files
from tests.drafters.logit_oracles import AssistantOracle
from tests.kernels import triton_degrees, triton_latent
from tests.models.gemma4_models import random_assistant, random_gemma
from tests.models.oracles import WHOLE_ROWS, assert_matches, chain_round, load
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, ROOT, expected_cases, skip_unless

CASES = dict(cases(torch.device("cpu"), full=False))
CASES |= dict(experts.cases(torch.device("cpu"), full=False))


def crowded_attention():
    """Several spans a lane and rows in turns, which otherwise take thousands of keys."""
    from dist_specdec.kernels.triton import attention, lanes

    with (
        patch.multiple(attention, FULL_WAVE=2, _SPAN=32, _MAX_PROGRAMS=1),
        patch.object(lanes, "SCRATCH_BYTES", 5000),
    ):
        CASES["attend 32 wide, float32"]()
        CASES["attend 16 wide, float32"]()
        CASES["trees 32 wide, float32"]()


@contextmanager
def interpreted_engine(target, **options):
    """The interpreter's time goes by the program, so this runs few. `CASES` have the real grids."""
    from dist_specdec.kernels.triton import attention, launching, matmul

    def one_tile(rows, matrix, dtype, real=matmul._tile):
        outputs = launching.power_of_two(max(matrix.outputs, 16))  # a router may have fewer
        return real(rows, matrix, dtype)._replace(outputs=outputs)

    with (
        patch.object(matmul, "_tile", one_tile),
        patch.object(attention, "_MAX_PROGRAMS", 1),
        local(target, kernels="triton", max_seq_len=64, **options) as engine,
    ):
        assert engine.status().ranks[0].kernels == "triton"
        yield engine


def engine_reproduces_tokens_and_proposals():
    case = expected_cases(GEMMA_HEAD)[0]
    with interpreted_engine(GEMMA, draft=GEMMA_HEAD, chain=3) as engine:
        result = engine.generate(case["prompt_ids"], max_tokens=6, trace=True)
    assert result.token_ids == case["token_ids"][:6]
    assert result.trace[:2] == [
        chain_round(r["proposed"], r["accepted"]) for r in case["rounds"][:2]
    ]


def recorded_rounds_give_the_eager_tokens_and_proposals():
    """Unlike requests, so that rows are padded; hot, so that a random head is accepted at times."""
    requests = [
        {"prompt": random_ids(3, 0), "chain": 2, "top_k": 200, "top_p": 0.95},
        {"prompt": random_ids(2, 1), "chain": 1, "frequency_penalty": 2},
    ]
    params = {"temperature": 8, "seed": 3, "max_tokens": 10, "trace": True}
    with TemporaryDirectory() as name:
        target = random_llama(Path(name) / "target", num_hidden_layers=1)
        draft = random_llama(Path(name) / "draft", seed=1, num_hidden_layers=1)
        replays = []

        def capture(pool, program):
            return lambda: replays.append(program) or program()

        def outputs(**options):
            with interpreted_engine(target, draft=draft, **options) as engine:
                results = engine.generate_many(requests, **params)
            return [(result.token_ids, result.trace) for result in results]

        with patch.object(GraphPool, "capture", capture):
            recorded = outputs()
        assert recorded == outputs(graphs=False)
    assert sum("Rounds" in program.__qualname__ for program in replays) >= 2
    assert len({each["accepted"] for _, trace in recorded for each in trace}) > 1


def quantized_engine_reproduces_tokens_and_logprobs():
    folder = CHECKPOINTS / "gemma4-tiny-int4"
    case = expected_cases(folder)[0]
    with interpreted_engine(folder) as engine, local(folder, kernels="torch") as reference:
        found, exact = (
            backend.generate(case["prompt_ids"], max_tokens=2, logprobs=8)
            for backend in (engine, reference)
        )
    assert found.token_ids == case["token_ids"][:2]
    for ours, theirs in zip(found.logprobs, exact.logprobs, strict=True):
        assert ours.top == pytest.approx(theirs.top, abs=1e-3)


def awq_and_gptq_engines_match_transformers():
    """One has fp16 zeros, and the other has none."""
    with TemporaryDirectory() as name:
        source = random_llama(Path(name) / "llama", intermediate_size=96, num_hidden_layers=1)
        for scheme in ("awq", "gptq"):
            settings = gptq_awq_files.SCHEMES[scheme]
            packed, plain = gptq_awq_files.write(source, Path(name) / scheme, settings)
            with interpreted_engine(packed) as engine:
                result = engine.generate(random_ids(5), max_tokens=2, **WHOLE_ROWS)
            assert_matches(result, load(plain))


def per_layer_embeddings_and_a_centroid_head_match_transformers():
    with TemporaryDirectory() as name:
        target = random_gemma("E4B", Path(name) / "target")
        assistant = random_assistant("E4B", Path(name) / "assistant")
        with interpreted_engine(target, draft=assistant, chain=1) as engine:
            result = engine.generate(random_ids(5), max_tokens=3, trace=True, **WHOLE_ROWS)
        oracle = AssistantOracle(assistant, load(target))
    assert_matches(result, oracle.target)
    assert result.trace == oracle.rounds(result.prompt_token_ids, result.token_ids, 1)


def experts_match_transformers():
    """In a replayed round, with routing by groups and a shared expert."""
    folder = CHECKPOINTS / "glm4-moe-tiny"
    with interpreted_engine(folder, method="none", tokenizer_path=GEMMA) as engine:
        result = engine.generate(random_ids(3), max_tokens=2, **WHOLE_ROWS)
    assert_matches(result, load(folder))


CHECKS = CASES | {
    check.__name__: check
    for check in (
        crowded_attention,
        engine_reproduces_tokens_and_proposals,
        recorded_rounds_give_the_eager_tokens_and_proposals,
        quantized_engine_reproduces_tokens_and_logprobs,
        awq_and_gptq_engines_match_transformers,
        per_layer_embeddings_and_a_centroid_head_match_transformers,
        experts_match_transformers,
    )
}
CHECKS |= {f"at every degree: {name}": check for name, check in triton_degrees.CHECKS.items()}
CHECKS |= triton_latent.CHECKS


def run_interpreted(module):
    """What a test module prints as JSON, when it is run under the interpreter."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    finished = subprocess.run(
        [sys.executable, "-m", module],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(finished.stdout)


@pytest.fixture(scope="module")
def failures():
    return run_interpreted("tests.kernels.test_triton_interpreted")


@pytest.mark.slow
@pytest.mark.timeout(3600)  # the first waits for them all, and CI gives them only spare time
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

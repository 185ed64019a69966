"""Speculation, chunking and the TP degree change the speed, and not one bit of the output."""

import pytest

from tests.builders import local, plan, sharing_ranks
from tests.models.oracles import WHOLE_ROWS, assert_matches
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)


def on_ray(*values):
    return pytest.param(*values, marks=pytest.mark.cluster)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.native
def test_a_long_greedy_output_equals_plain_decoding_at_every_chain_length(dtype, gemma_oracle):
    request = {"prompt": CASES[1]["prompt_ids"], "max_tokens": 500, "ignore_eos": True}
    with local(GEMMA, dtype=dtype) as engine:
        plain = engine.generate(**request, logprobs=1)
    if dtype == "float32":
        assert_matches(plain, gemma_oracle)
    with local(GEMMA, draft=GEMMA_HEAD, dtype=dtype) as engine:
        for chain in range(1, 9):
            result = engine.generate(**request, chain=chain)
            assert result.token_ids == plain.token_ids
            assert len(result.stats.reached) == chain
            assert result.stats.tau > 1.2


@pytest.mark.parametrize(
    ("tp", "kernels"),
    [(1, "auto"), (1, "torch"), on_ray(2, "torch"), *(on_ray(tp, "auto") for tp in (2, 3, 4))],
)
def test_bf16_logits_are_bit_identical_across_chain_lengths_and_prefill_chunks(
    tp, kernels, request
):
    if tp > 1:
        request.getfixturevalue("embedded_ray")
    options = {"tp": tp, "runtime": "ray" if tp > 1 else "local", "kernels": kernels}
    plans = [
        plan(GEMMA, draft=GEMMA_HEAD, dtype="bfloat16", max_batch_tokens=chunk, **options)
        for chunk in (512, 33, 7, 1)
    ]

    def rows(engine, chain):
        result = engine.generate(CASES[5]["prompt_ids"], chain=chain, max_tokens=20, **WHOLE_ROWS)
        assert bool(chain) == any(result.stats.accepted)
        return result.logprobs

    with sharing_ranks(plans) as (whole, *chunked):
        plain = rows(whole, 0)
        assert [len(row.top) for row in plain] == [1024] * 20
        if tp > 1 and whole.status().ranks[0].kernels == "native":
            with local(GEMMA, dtype="bfloat16") as one_rank:
                assert rows(one_rank, 0) == plain
        for chain in (1, 3, 8):
            assert rows(whole, chain) == plain
        for engine, chain in zip(chunked, (0, 3, 5), strict=True):
            assert rows(engine, chain) == plain


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_bf16_logits_stay_close_to_transformers(kernels, gemma_oracle):
    with local(GEMMA, dtype="bfloat16", kernels=kernels) as engine:
        result = engine.generate(CASES[7]["prompt_ids"], max_tokens=1, logprobs=20)
    assert_matches(result, gemma_oracle, tolerance=0.25)

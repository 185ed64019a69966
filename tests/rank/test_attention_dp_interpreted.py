"""Padded rounds under `attention_dp` on the Triton kernels, under Triton's interpreter."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.builders import random_ids, random_qwen2, threaded
from tests.parallel.forked_ranks import report, run_interpreted
from tests.rank.test_attention_dp import TWO, bits, groups_used, run
from tests.rank.test_trees_interpreted import few_programs_one_at_a_time


def compare_two_groups_with_one_rank():
    prompts = [random_ids(3, seed) for seed in range(2)]
    options = {"kernels": "triton", "dtype": "bfloat16", "max_seq_len": 32}
    with TemporaryDirectory() as name, few_programs_one_at_a_time():
        target = random_qwen2(Path(name), num_hidden_layers=1)
        with threaded(target, **options) as (engine, _):
            alone = run(engine, prompts, max_tokens=3)
        with threaded(target, draft=target, chain=1, **options, **TWO) as (engine, ranks):
            divided = run(engine, prompts, max_tokens=3)
    assert bits(divided) == bits(alone) and groups_used(ranks) == {0, 1}
    assert any(answers[0].recording_s for answers in ranks.answers)


@pytest.mark.slow
def test_two_groups_with_a_drafter_give_the_bits_of_one_rank():
    (failure,) = run_interpreted("tests.rank.test_attention_dp_interpreted").values()
    assert failure is None, failure


if __name__ == "__main__":
    report({"two groups": compare_two_groups_with_one_rank})

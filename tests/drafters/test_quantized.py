"""In bf16 a drafter's matrices are 8-bit by default, which may cost a little acceptance only."""

import pytest

from tests.builders import local
from tests.models.oracles import proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases


@pytest.mark.parametrize("draft", [GEMMA, GEMMA_HEAD], ids=["model", "eagle3"])
@pytest.mark.native
def test_an_8_bit_draft_proposes_nearly_what_the_unquantized_one_does(draft):
    prompts, runs = [case["prompt_ids"] for case in expected_cases(GEMMA_HEAD)], []
    prompts += [prompt[:-2] for prompt in prompts]  # only rounds that stay in step can be compared
    for quantize in ("none", "auto"):
        options = {"dtype": "bfloat16", "draft_option": {"quantize": quantize}}
        with local(GEMMA, draft=draft, chain=2, **options) as engine:
            runs.append(engine.generate_many(prompts, max_tokens=150, ignore_eos=True, trace=True))
            quantizes = engine.status().ranks[0].kernels == "native"

    same = []
    for exact, quantized in zip(*runs, strict=True):
        assert quantized.token_ids == exact.token_ids
        ours, theirs = proposals(quantized), proposals(exact)
        same += [ours[known] == theirs[known] for known in ours.keys() & theirs.keys()]
    assert len(same) > 300
    assert sum(same) / len(same) > 0.9
    assert all(same) != quantizes
    exact_rounds, quantized_rounds = (sum(each.stats.rounds for each in run) for run in runs)
    assert quantized_rounds < 1.05 * exact_rounds

"""Every kind of drafter takes up its work again on new ranks, whose caches are empty."""

from itertools import accumulate

import pytest

from dist_specdec.driver.interfaces import RankLost
from tests.builders import ThreadRanks, random_ids, random_qwen3, threaded
from tests.drafters.logit_oracles import ASSISTANT, DFLASH
from tests.models.mtp_models import TRAINED
from tests.support import GEMMA, GEMMA_HEAD

REQUESTS = [{"prompt": random_ids(20 + 9 * n, n), "temperature": n % 2} for n in range(3)]
PARAMS = {"max_tokens": 48, "ignore_eos": True, "seed": 3, "trace": True}
FATAL_STEP = 6


class FragileRanks(ThreadRanks):
    replaceable = True

    def step(self, step, meanwhile):
        result = super().step(step, meanwhile)
        if len(self.steps) == FATAL_STEP:
            raise RankLost("rank 1 died")
        return result


def pard(folder):
    draft = random_qwen3(folder / "draft", seed=1, pard_token=4, spd_type="pard")
    return {"target": random_qwen3(folder / "target"), "draft": draft}


DRAFTERS = {
    "eagle3": lambda _: {"target": GEMMA, "draft": GEMMA_HEAD},
    "assistant": lambda _: {"target": GEMMA, "draft": ASSISTANT},
    "dflash": lambda _: {"target": GEMMA, "draft": DFLASH},
    "mtp": lambda _: {"target": TRAINED, "method": "mtp", "tokenizer_path": GEMMA},
    "suffix": lambda _: {"target": GEMMA, "method": "suffix"},
    "pard": pard,
}


def late_proposals(result):
    """By distance from the end, since the prefill that resumes emits a token outside any round."""
    rounds = result.trace[FATAL_STEP:][::-1]
    distances = accumulate(each["accepted"] + 1 for each in rounds)
    return {at: r["proposed"] for at, r in zip(distances, rounds, strict=True) if r["proposed"]}


@pytest.mark.parametrize("name", DRAFTERS)
def test_tokens_and_proposals_are_those_of_an_undisturbed_run(name, tmp_path):
    with threaded(kind=FragileRanks, tp=2, chain=3, **DRAFTERS[name](tmp_path)) as (engine, _):
        disturbed, calm = (engine.generate_many(REQUESTS, **PARAMS) for _ in range(2))
        assert engine.status().restarts == 1
    compared = 0
    for result, expected in zip(disturbed, calm, strict=True):
        assert (result.token_ids, result.stats.preemptions) == (expected.token_ids, 1)
        drafted, wanted = late_proposals(result), late_proposals(expected)
        shared = drafted.keys() & wanted.keys()
        assert {at: drafted[at] for at in shared} == {at: wanted[at] for at in shared}
        compared += len(shared)
    assert compared >= 15

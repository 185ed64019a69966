"""Steps are kept small enough for CPU ranks to finish within `step_timeout`."""

import pytest

from dist_specdec.driver import deadline
from dist_specdec.results import RankInfo
from dist_specdec.tools.gpu_check.models import Gemma
from tests.builders import random_ids, threaded
from tests.support import GEMMA, GEMMA_HEAD


@pytest.mark.parametrize(
    ("device", "threads", "timeout", "tokens"),
    [("cpu", 1, 120, 78), ("cpu", 1, 600, 390), ("cpu", 16, 120, 512), ("cuda:0", 1, 120, 512)],
)
def test_the_31b_on_two_ranks_takes_on_what_they_can_finish(device, threads, timeout, tokens):
    plan = Gemma(int4=True).plan(tp=2, step_timeout=timeout)
    ranks = [RankInfo(rank, "target", "host", 1, device, "any", threads, 0) for rank in range(2)]
    assert deadline.tokens_per_step(plan, ranks) == tokens


def test_slow_ranks_get_smaller_chunks_and_give_the_same_bits(monkeypatch):
    def run():
        with threaded(GEMMA, draft=GEMMA_HEAD, chain=3, dtype="bfloat16") as (engine, ranks):
            results = engine.generate_many(
                [random_ids(200), random_ids(9)], max_tokens=9, logprobs=3
            )
        largest = max(sum(work.end - work.start for work in step.work) for step in ranks.steps)
        return largest, [result.logprobs for result in results]

    whole, wanted = run()
    monkeypatch.setattr(deadline, "_THREAD_FLOPS", 1e6)
    largest, found = run()
    assert largest < 100 < whole and found == wanted


def test_a_chunk_size_that_was_asked_for_is_not_lowered_in_silence(caplog):
    rank = RankInfo(0, "target", "host", 1, "cpu", "any", 2, 0)
    assert deadline.tokens_per_step(Gemma().plan(), [rank]) == 78 and "Steps" not in caplog.text
    assert deadline.tokens_per_step(Gemma().plan(max_batch_tokens=256), [rank]) == 78
    assert "Steps take 78 tokens" in caplog.text

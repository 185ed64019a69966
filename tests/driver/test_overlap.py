"""The driver detokenizes and delivers one step's tokens while the ranks compute the next."""

import pytest

from dist_specdec.text.stream import TextStream
from tests.builders import ThreadRanks, threaded
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASE = expected_cases(GEMMA_HEAD)[0]


class WatchedRanks(ThreadRanks):
    computing = False

    def step(self, step, meanwhile):
        self.computing = True
        try:
            return super().step(step, meanwhile)
        finally:
            self.computing = False


@pytest.mark.parametrize("stop", [[], ["never said"]], ids=["plain", "stop-string"])
def test_only_stop_strings_and_the_last_round_are_detokenized_between_steps(stop, monkeypatch):
    during, push = [], TextStream.push
    with threaded(GEMMA, WatchedRanks, draft=GEMMA_HEAD, chain=3) as (engine, ranks):
        monkeypatch.setattr(
            TextStream, "push", lambda *a, **k: during.append(ranks.computing) or push(*a, **k)
        )
        deltas = list(engine.stream(CASE["prompt_ids"], max_tokens=16, stop=stop))
    assert [token for delta in deltas for token in delta.token_ids] == CASE["token_ids"]
    assert len(deltas) == len(ranks.steps)
    overlapped = 0 if stop else 16 - len(deltas[-1].token_ids)
    assert during == [True] * overlapped + [False] * (16 - overlapped)

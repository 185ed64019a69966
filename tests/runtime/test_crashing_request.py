"""On Ray, a request that kills its rank fails alone. tests/driver/ has the other kinds."""

import pytest

from dist_specdec import RequestError
from tests.runtime.fatal_drafter import FATAL_PROMPT
from tests.runtime.faults import PROMPTS, engine_with

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]


def test_four_others_finish_unchanged_and_its_retries_cost_no_restart():
    requests = [{"prompt": PROMPTS[i][:40], "seed": i, "temperature": i % 2} for i in range(4)]
    params = {"max_tokens": 60, "ignore_eos": True}
    with engine_with(tp=1, draft=None, method="tests.runtime.fatal_drafter:Fatal") as engine:
        expected = [result.token_ids for result in engine.generate_many(requests, **params)]
        *others, fatal = engine.generate_many([*requests, FATAL_PROMPT], **params)
        assert [result.token_ids for result in others] == expected
        assert "crashes a rank" in fatal.error and "rank 0" in fatal.error
        for _ in range(5):
            with pytest.raises(RequestError, match="crashed a rank"):
                engine.generate(FATAL_PROMPT, **params)
        assert engine.generate(**requests[0], **params).token_ids == expected[0]
        assert (engine.status().state, engine.status().restarts) == ("ready", 3)

"""Enforced tool calls from a real engine: valid, and the same with a drafter as without."""

import pytest

from dist_specdec.server.model import ServedModel
from tests.builders import local, plan
from tests.server.forced_calls import count_forced_calls
from tests.server.tool_models import SYNTAXES, tool_folder
from tests.support import GEMMA, GEMMA_HEAD

COUNT = 12  # for each format; benchmarks/forced_calls.py makes 200 with a larger model


@pytest.mark.native
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_forced_calls_validate_and_equal_plain_decoding(syntax, tmp_path):
    folder = tool_folder(tmp_path / syntax, syntax)
    model = ServedModel(plan(GEMMA, tokenizer_path=folder), "tiny")
    with local(GEMMA, draft=GEMMA_HEAD, tokenizer_path=folder, dtype="bfloat16", chain=4) as engine:
        counts = count_forced_calls(engine, model, range(COUNT), chain=4)
    assert (counts["equal"], counts["errors"]) == (COUNT, 0)
    assert counts["valid"] == counts["finished"] >= 0.75 * COUNT
    assert 0 < counts["accepted"] < counts["reached"]

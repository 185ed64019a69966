"""Models with latent attention and experts, and their drafters, in recorded rounds and in trees."""

import pytest

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.rank import recording
from dist_specdec.rank.loading import Rank
from tests.builders import local, random_ids, threaded
from tests.drafters.test_latent_heads import mistral_head
from tests.models import latent_models, mtp_models
from tests.rank.node_logits import off_the_first_branch

pytestmark = pytest.mark.native

# Hot enough for random drafts to be accepted. The indexer starts to choose at position 20.
PARAMS = {"max_tokens": 22, "temperature": 2, "seed": 1, "logprobs": 3, "trace": True}
PROMPTS = [random_ids(length, length) for length in (9, 14, 30, 17, 5)]


@pytest.fixture(scope="module", params=["deepseek_v32", "mistral"])
def drafted(request, tmp_path_factory):
    """The options of a target and its own kind of drafter."""
    target = tmp_path_factory.mktemp(request.param)
    if request.param == "mistral":
        latent_models.mistral(target)
        _, head = mistral_head(tmp_path_factory.mktemp("head"))
        return {"target": target, "draft": head, "chain": 3}
    mtp_models.Family(target, request.param, modules=1)
    return {"target": target, "method": "mtp", "chain": 3}


@pytest.fixture(scope="module")
def plain(drafted):
    """Each prompt's tokens and log-probabilities, with nothing drafted or recorded."""
    with local(drafted["target"], graphs=False) as engine:
        return [result.logprobs for result in engine.generate_many(PROMPTS, **PARAMS)]


def test_a_round_is_one_call_into_c_and_changes_no_bit(drafted, plain, monkeypatch):
    calls, rounds, run, step = [], [], Caller._run, Rank.step

    def counted(rank, message):
        calls.clear()
        result = step(rank, message)
        if all(work.start > len(PROMPTS[0]) for work in message.work) and not message.pages:
            rounds.append(len(calls))
        return result

    with local(**drafted) as engine:
        assert engine.generate(PROMPTS[0], **PARAMS).logprobs == plain[0]
        monkeypatch.setattr(Caller, "_run", lambda *a: calls.append(a) or run(*a))
        monkeypatch.setattr(Rank, "step", counted)
        result = engine.generate(PROMPTS[0], **PARAMS | {"logprobs": None})
    assert any(result.stats.accepted)
    assert len(rounds) > 3 and set(rounds[:-1]) == {1}  # in the last, the drafter only catches up


def test_trees_change_no_bit_at_two_ranks_or_padded_as_on_a_gpu(drafted, plain, monkeypatch):
    def check(**options):
        with threaded(**drafted, tree=9, **options) as (engine, _):
            results = engine.generate_many(PROMPTS, **PARAMS)
        assert [result.logprobs for result in results] == plain
        assert len(off_the_first_branch(results)) >= 3

    check(tp=2)
    monkeypatch.setattr(Kernels, "capturable", True)
    monkeypatch.setattr(recording, "_FREE_ROWS", 512)
    check()

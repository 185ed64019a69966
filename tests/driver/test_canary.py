"""The canary, and the steps that requests sit out in a trial, suit any state that a rank keeps."""

from dist_specdec.driver.interfaces import RankLost
from tests.builders import ThreadRanks, random_ids, threaded
from tests.models import mtp_models, seq2seq_models

PROMPTS = [random_ids(9 + seed, seed, low=5, high=50) for seed in range(3)]
PARAMS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1}


class RaisingOnce(ThreadRanks):
    """Once `armed`, it raises in a step that has drafts. Its requests are then tried apart."""

    replaceable = True
    armed = False

    def step(self, step, meanwhile):
        if self.armed and step.drafts:
            self.armed = False
            raise RankLost("rank 0 failed", [0], raised=True)
        return super().step(step, meanwhile)


def assert_unchanged_by_trials(target, params, **options):
    with threaded(target, RaisingOnce, chain=2, **options) as (engine, ranks):
        expected = engine.generate_many(PROMPTS, **params)
        assert [each.error for each in expected] == [None] * len(PROMPTS)
        ranks.armed = True
        results = engine.generate_many(PROMPTS, **params)
        assert engine.status().restarts == 1
    assert [each.logprobs for each in results] == [each.logprobs for each in expected]
    assert all(len(each.logprobs) == params["max_tokens"] for each in results)


def test_with_an_encoder():
    target = seq2seq_models.folder("m2m_100")
    assert_unchanged_by_trials(target, PARAMS | seq2seq_models.LANGUAGES, draft=target)


def test_with_mambas_state(tmp_path):
    target = mtp_models.Family(tmp_path, "nemotron_h", 1).folder
    assert_unchanged_by_trials(target, PARAMS, method="mtp")

import os
import signal
from itertools import pairwise, takewhile

import pytest

import dist_specdec
from dist_specdec.driver.speculation.guess import follow
from tests.builders import local
from tests.models import seq2seq_models as small
from tests.models.seq2seq_models import LANGUAGES

WORDS = ["the", "cat", "that", "we", "saw", "sat", "on", "a", "warm", "wall"]
# It grows, is revised, shrinks, and then stays as it is.
UPDATES = [" ".join(WORDS[:count]) for count in range(1, 11)]
UPDATES += [UPDATES[-1].replace("cat", "cot"), UPDATES[5], UPDATES[5]]
PARAMS = {"max_tokens": 24, "min_tokens": 20, **LANGUAGES}


@pytest.fixture(scope="module")
def engine():
    with local(small.folder("m2m_100"), draft=small.folder("m2m_100", 0.15), chain=3) as engine:
        yield engine


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "repetition_penalty": 1.3}])
def test_every_update_equals_translating_from_scratch(sampling, engine):
    session = engine.live(**PARAMS, **sampling)
    updates = [session.update(text) for text in UPDATES]
    afresh = engine.generate_many(
        UPDATES, chain=0, seed=updates[0].result.seed, **PARAMS, **sampling
    )
    assert [(u.text, u.result.token_ids) for u in updates] == [
        (r.text, r.token_ids) for r in afresh
    ]
    assert len({update.text for update in updates}) > 3


def test_the_last_translation_is_the_first_draft_and_the_model_takes_over(engine):
    session = engine.live(trace=True, **PARAMS)
    results = [session.update(text).result for text in UPDATES]
    for before, now in pairwise(results):
        assert now.trace[0]["proposed"] == before.token_ids[:16]
    assert any(len(e["proposed"]) == 3 for result in results[1:] for e in result.trace[1:-1])
    assert [entry["accepted"] for entry in results[-1].trace] == [
        16,
        len(results[-1].token_ids) - 18,
    ]


def test_the_stable_part_is_the_words_that_two_updates_share(engine):
    session = engine.live(**PARAMS)
    updates = [session.update(text) for text in UPDATES]
    assert updates[0].stable == ""
    for before, now in pairwise(updates):
        pairs = zip(before.text.split(), now.text.split(), strict=False)
        shared = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        assert now.text.startswith(now.stable)
        assert now.stable.split() == shared
    assert any("" != update.stable != update.text for update in updates)
    session.reset()
    assert session.update(UPDATES[-1]).stable == ""


@pytest.mark.parametrize(
    ("output", "drafts"),
    [
        ([], [1, 2, 3, 4, 2, 5, 6, 7, 8, 9]),
        ([1, 2], [3, 4, 2, 5, 6, 7, 8, 9]),
        ([1, 0], []),
        ([1, 0, 3], [4, 2, 5, 6]),
        ([0, 4, 2], [5, 6, 7, 8, 9]),
        ([0, 0, 0, 0, 2], [5, 6, 7, 8]),
        ([0, 9], []),
    ],
)
def test_a_guess_resumes_where_the_output_meets_it_again(output, drafts):
    assert follow((1, 2, 3, 4, 2, 5, 6, 7, 8, 9), output) == drafts


def test_a_refused_update_leaves_the_session_as_it_was(engine):
    session = engine.live(**PARAMS)
    first = session.update("the cat")
    for text, words in ((" ", "not blank"), ("a " * 100, "the source has 103 tokens")):
        with pytest.raises(dist_specdec.RequestError, match=words):
            session.update(text)
    assert session.update("the cat").stable == first.text.rstrip()


def test_a_decoder_only_target_is_refused(gemma):
    with pytest.raises(dist_specdec.RequestError, match="needs an encoder-decoder target"):
        gemma.live()


@pytest.mark.cluster
@pytest.mark.usefixtures("embedded_ray")
def test_a_session_under_ray_outlives_a_rank(engine):
    models = {"target": small.folder("m2m_100"), "draft": small.folder("m2m_100", 0.15)}
    with dist_specdec.start(**models, dtype="float32", device="cpu", threads=1) as remote:
        session = remote.live(**PARAMS)
        texts = [session.update(text).text for text in UPDATES[:3]]
        os.kill(remote.status().ranks[0].pid, signal.SIGKILL)
        texts += [session.update(text).text for text in UPDATES[3:6]]
        assert remote.status().restarts == 1
    assert texts == [result.text for result in engine.generate_many(UPDATES[:6], **PARAMS)]

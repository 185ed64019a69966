"""Rounds that are recorded as one list of native calls, against the same rounds run from Python."""

import pytest

import dist_specdec
from dist_specdec.cache.taps import overflows_ring
from dist_specdec.config.plan import SAMPLED_AT_ONCE, TAP_ROWS
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.rank import recording
from dist_specdec.rank.loading import Rank
from tests.builders import local, random_ids, threaded
from tests.models.mtp_models import Family
from tests.rank.requests import DRAFTS, REQUESTS
from tests.support import GEMMA, GEMMA_HEAD

PARAMS = {"max_tokens": 30, "seed": 1, "trace": True, "ignore_eos": True}


def outputs(engine, **params):
    results = engine.generate_many(REQUESTS, **PARAMS, **params)
    return [(result.token_ids, result.trace, result.logprobs) for result in results]


@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_recorded_rounds_give_the_eager_tokens_proposals_and_logprobs(draft, monkeypatch):
    monkeypatch.setattr(recording, "RECURRENCES", 0)
    options = {"draft": draft, "dtype": "bfloat16", "max_batch_tokens": 40}
    with local(GEMMA, **options) as recorded, local(GEMMA, graphs=False, **options) as eager:
        for params in {}, {"logprobs": 3}:
            assert outputs(recorded, **params) == outputs(eager, **params)


@pytest.mark.parametrize("draft", [*DRAFTS.values(), None], ids=[*DRAFTS, "none"])
def test_a_round_is_one_call_into_c(draft, monkeypatch):
    calls, rounds, run, step = [], [], Caller._run, Rank.step

    def counted(rank, message):
        calls.clear()
        result = step(rank, message)
        if all(work.start > 8 for work in message.work) and not message.pages:
            rounds.append(len(calls))
        return result

    monkeypatch.setattr(Caller, "_run", lambda *a: calls.append(a) or run(*a))
    monkeypatch.setattr(Rank, "step", counted)
    with local(GEMMA, draft=draft, chain=3 if draft else 0) as engine:
        sampled = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "max_tokens": 60}
        engine.generate(random_ids(8), **PARAMS | sampled)
    assert len(rounds) > 5 and set(rounds[:-1]) == {1}  # in the last, the drafter only catches up


@pytest.mark.parametrize(
    ("family", "layers"), [("glm4_moe", {}), ("nemotron_h", {"hybrid_override_pattern": "E*E-"})]
)
def test_a_round_with_experts_is_recorded_and_gives_the_eager_logprobs(family, layers, tmp_path):
    target = Family(tmp_path, family, **layers).folder

    def run(**options):
        with threaded(target, draft=target, chain=2, dtype="bfloat16", **options) as (llm, ranks):
            result = llm.generate(random_ids(8), temperature=1, logprobs=3, **PARAMS)
        recordings = sum(bool(answer.recording_s) for (answer,) in ranks.answers)
        return (result.token_ids, result.trace, result.logprobs), recordings, len(ranks.answers)

    replayed, recordings, rounds = run()
    assert 0 < recordings < rounds / 2
    assert run(graphs=False) == (replayed, 0, rounds)


def test_a_batchs_round_is_recorded_once_its_size_has_recurred():
    with threaded(GEMMA) as (engine, ranks):
        engine.generate_many([random_ids(5, n) for n in range(3)], **PARAMS | {"max_tokens": 40})
    pairs = zip(ranks.steps, ranks.answers, strict=True)
    rounds = [answers[0] for step, answers in pairs if [w.rows for w in step.work] == [1] * 3]
    assert [n for n, each in enumerate(rounds) if each.recording_s] == [2 * recording.RECURRENCES]


def test_a_size_that_recurs_replaces_the_longest_idle_recording(monkeypatch):
    monkeypatch.setattr(recording.NativeRounds, "most_recordings", 2)
    monkeypatch.setattr(recording, "RECURRENCES_TO_REPLACE", 3)
    with threaded(GEMMA) as (engine, ranks):

        def recorded_in(**params):
            """Which of a request's steps made a recording. Each kind of request is one size."""
            ranks.answers.clear()
            engine.generate([2], **PARAMS | {"max_tokens": 6} | params)
            return [n for n, (answer,) in enumerate(ranks.answers) if answer.recording_s]

        kinds = {}, {"logprobs": 1}, {"temperature": 1, "top_k": 5}
        found = [recorded_in(**kinds[kind]) for kind in (0, 1, 0, 2, 0, 2, 1)]
    assert found == [[0], [0], [], [3], [], [], [3]]


@pytest.mark.parametrize("chunk", [7, TAP_ROWS - 1, TAP_ROWS + 1, 512])
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_prompts_taps_reach_the_drafter_in_chunks_of_any_size(name, chunk):
    prompts = [random_ids(length, length) for length in (200, TAP_ROWS, 3, 130)]

    def proposals(**options):
        with local(GEMMA, draft=DRAFTS[name], chain=3, **options) as engine:
            return [result.trace for result in engine.generate_many(prompts, **PARAMS)]

    assert proposals(max_batch_tokens=chunk, max_batch=2) == proposals(max_batch_tokens=24)


def test_a_prompts_taps_are_freed_if_it_ends_before_the_drafter_reads_them():
    prompts = [random_ids(2 * TAP_ROWS, n) for n in range(3)]
    with threaded(GEMMA, draft=GEMMA_HEAD, chain=3) as (engine, ranks):
        engine.generate_many(prompts, stop_token_ids=list(range(1024)))
        engine.generate(random_ids(3), max_tokens=1)
    assert any(map(overflows_ring, ranks.steps[0].work))
    assert not ranks.runners[0].round.taps._spills


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_more_rows_than_are_sampled_at_once_give_each_requests_own_result(name):
    requests = [{"prompt": random_ids(4 + n % 5, n), "logprobs": n % 3 or None} for n in range(45)]
    params = PARAMS | {"max_tokens": 9, "temperature": 1.5, "top_k": 40, "presence_penalty": 1}
    with threaded(GEMMA, draft=DRAFTS[name], chain=3, max_batch=45) as (engine, ranks):
        together = engine.generate_many(requests, **params)
        alone = [engine.generate(**request, **params) for request in requests]
    assert max(sum(work.chain for work in step.work) for step in ranks.steps) > SAMPLED_AT_ONCE
    for found, expected in zip(together, alone, strict=True):
        assert (found.token_ids, found.trace) == (expected.token_ids, expected.trace)
        assert found.logprobs == expected.logprobs


@pytest.mark.cluster
@pytest.mark.parametrize("placement", [{}, {"draft_tp": 1}], ids=["shared", "one-rank"])
def test_recorded_collectives_give_one_ranks_tokens(placement):
    options = {"draft": GEMMA_HEAD, "dtype": "float32", "device": "cpu", "prefix_cache": False}
    with local(GEMMA, graphs=False, **options) as eager:
        expected = [ids for ids, _, _ in outputs(eager)]
    with dist_specdec.start(GEMMA, tp=2, **options, **placement) as engine:
        # One at a time, so that each size is recorded at once.
        assert [engine.generate(**request, **PARAMS).token_ids for request in REQUESTS] == expected

"""A rank dies or freezes: the engine recovers, or callers learn why it cannot."""

import re

import pytest

from dist_specdec import EngineError
from tests.runtime.faults import (
    DEDICATED,
    PROMPTLY,
    PROMPTS,
    SLACK,
    STEP_TIMEOUT,
    Newcomers,
    Workload,
    alive,
    endless,
    engine_with,
    eventually,
    inflict,
    rank_processes,
    undisturbed,
    within,
)

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]


def named_ranks(message):
    return re.findall(r"rank (\d+)", message)


@pytest.mark.parametrize(
    ("fault", "victim", "options", "cause", "deadline"),
    [
        ("kill", 1, {}, "died", PROMPTLY),
        ("suspend", 0, {"step_timeout": STEP_TIMEOUT}, "step_timeout", STEP_TIMEOUT + SLACK),
    ],
    ids=["killed", "paused"],
)
def test_without_restarts_calls_fail_in_time_and_name_the_rank(
    fault, victim, options, cause, deadline
):
    with engine_with(max_restarts=0, **options) as engine:
        ranks, streams = rank_processes(engine), [endless(engine), endless(engine)]
        inflict(fault, ranks[victim])
        for stream in streams:
            with within(deadline), pytest.raises(EngineError, match=cause) as caught:
                list(stream)
        message = str(caught.value)
        assert named_ranks(message) == [str(victim)]
        assert f"pid {ranks[victim].pid}" in message

        status = engine.status()
        assert (status.state, status.error, status.running) == ("failed", message, 0)
        with pytest.raises(EngineError, match=re.escape(message)):
            engine.generate(PROMPTS[0])
        assert engine.generate_many(PROMPTS[:1])[0].error == message
        eventually(lambda: not alive(ranks), PROMPTLY)


class TestRecovery:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, embedded_ray):
        with engine_with(step_timeout=STEP_TIMEOUT, max_restarts=10, **DEDICATED) as engine:
            yield engine

    @pytest.mark.parametrize(
        ("fault", "victim", "role"), [("kill", 0, "target"), ("suspend", 2, "draft")]
    )
    def test_open_streams_continue_unchanged(self, engine, caplog, capfd, fault, victim, role):
        expected = undisturbed()
        ranks, restarts = rank_processes(engine), engine.status().restarts
        workload = Workload(engine)
        workload.read(7, tokens=10)
        inflict(fault, ranks[victim])

        assert workload.finish() == expected
        assert workload.streams[7].result.stats.preemptions == 1
        status = engine.status()
        assert (status.state, status.restarts, status.kv_usage) == ("ready", restarts + 1, 0)
        assert named_ranks(caplog.text) == [str(victim)]
        assert f"({role}, pid {ranks[victim].pid} " in caplog.text
        assert capfd.readouterr().out == ""
        assert [rank for rank in ranks if rank not in rank_processes(engine)] == [ranks[victim]]
        eventually(lambda: not alive([ranks[victim]]), PROMPTLY)

    def test_a_rank_that_dies_idle_is_replaced_while_callers_queue_and_cancel(self, engine):
        expected, restarts = undisturbed(), engine.status().restarts
        newcomers = Newcomers()
        rank_processes(engine)[2].kill()
        replacement = newcomers.first("RankActor")
        replacement.suspend()  # holds the recovery open
        try:
            workload, unwanted = Workload(engine), engine.stream(PROMPTS[0])
            unwanted.cancel()
            assert [delta.finish_reason for delta in unwanted] == ["cancelled"]
            assert engine.status().state == "recovering"
        finally:
            replacement.resume()
        assert workload.finish() == expected
        assert engine.status().restarts == restarts + 1


def test_a_rank_lost_during_the_last_allowed_restart_fails_the_engine():
    with engine_with(tp=1, max_restarts=1) as engine:
        (rank,), stream, newcomers = rank_processes(engine), endless(engine), Newcomers()
        rank.kill()
        newcomers.first("RankActor").kill()
        with pytest.raises(EngineError, match=r"(?s)rank 0 .*died.*max_restarts \(1\) is used up"):
            list(stream)
        assert (engine.status().state, engine.status().restarts) == ("failed", 1)


def test_a_rank_that_freezes_as_it_starts_is_noticed_well_within_a_minute():
    newcomers = Newcomers()
    with engine_with(wait=False, tp=1, max_restarts=0, step_timeout=STEP_TIMEOUT) as engine:
        rank = newcomers.first("RankActor.listen")
        rank.suspend()
        with within(20 + SLACK), pytest.raises(EngineError, match="rank 0 did not start within"):
            engine.generate(PROMPTS[0])
        eventually(lambda: not alive([rank]), PROMPTLY)


@pytest.mark.parametrize("state", ["starting", "loading", "stepping", "recovering"])
def test_close_does_not_wait_for_a_frozen_rank(state):
    newcomers = Newcomers()
    with engine_with(wait=state in ("stepping", "recovering"), tp=1) as engine:
        if state == "recovering":
            (lost,), newcomers = rank_processes(engine), Newcomers()
            lost.kill()
        serving = state in ("loading", "stepping")
        rank = newcomers.first("RankActor.serve" if serving else "RankActor.listen")
        inflict("suspend", rank)
        stream = engine.stream(PROMPTS[0])
        if state == "stepping":
            eventually(lambda: engine.status().running)
        with within(PROMPTLY):
            engine.close()
        with pytest.raises(EngineError, match="closed"):
            list(stream)
    eventually(lambda: not alive([rank]), PROMPTLY)

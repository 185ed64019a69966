"""Replicas and lost drivers on a real Ray. tests/runtime/test_fleet.py has the client's rules."""

import psutil
import pytest
import ray

import dist_specdec
from benchmarks import soak
from dist_specdec import CheckpointError, EngineError
from dist_specdec.runtime import remote_driver
from dist_specdec.runtime.ray import private
from tests.runtime.faults import (
    OPTIONS,
    PROMPTLY,
    PROMPTS,
    alive,
    endless,
    engine_with,
    eventually,
    inflict,
    rank_processes,
)
from tests.runtime.updates import answers, tuned
from tests.support import GEMMA, GEMMA_HEAD

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]


def held():
    """What engines hold in the cluster, besides their processes."""
    groups = ray.util.placement_group_table().values()
    return {each["name"] for each in groups if each["state"] != "REMOVED"} | {*private.kv_keys("")}


def test_an_actor_that_ends_without_closing_its_engine_leaves_nothing_reserved():
    """Its rank needs the cluster's one CPU, so this comes before the engine that the rest share."""

    @ray.remote(num_cpus=0)
    class Owner:
        def start(self, options):
            self.engine = dist_specdec.start(**options)
            return self.engine.status().driver_pids

    def janitors():
        family = psutil.Process().children(recursive=True)
        return [each for each in family if "Janitor" in soak._title(each)]

    before, owner = held(), Owner.remote()
    [driver] = ray.get(owner.start.remote(OPTIONS | {"tp": 1, "draft": None}))
    processes = [psutil.Process(driver), *eventually(janitors)]
    assert held() - before
    ray.kill(owner)
    eventually(lambda: held() <= before and not alive(processes), 2 * PROMPTLY)


def test_a_frozen_driver_is_replaced_and_a_lost_one_counts_as_a_restart(monkeypatch):
    monkeypatch.setattr(remote_driver, "MIN_PATIENCE_S", 0)
    with engine_with(tp=1, max_restarts=1, step_timeout=5) as engine:
        params = {"max_tokens": 1500, "ignore_eos": True, "temperature": 1.0, "chain": 0}
        stream = engine.stream(PROMPTS[0], **params)
        deltas = [next(stream)]
        old = [psutil.Process(*engine.status().driver_pids), *rank_processes(engine)]
        inflict("suspend", old[0])
        while engine.status().restarts == 0 or engine.status().state != "ready":
            deltas.append(next(stream))
        stream.cancel()
        tokens = [token for delta in [*deltas, *stream] for token in delta.token_ids]
        params |= {"max_tokens": len(tokens), "seed": stream.result.seed}
        assert tokens == engine.generate(PROMPTS[0], **params).token_ids
        eventually(lambda: not alive(old), PROMPTLY)

        stream = endless(engine)
        psutil.Process(*engine.status().driver_pids).kill()
        for call in (lambda: list(stream), lambda: engine.generate(PROMPTS[0])):
            with pytest.raises(EngineError, match=r"the driver.*max_restarts \(1\) is used up"):
                call()
        assert engine.status().state == "failed"


@pytest.fixture(scope="module")
def pair(embedded_ray):
    before = held()
    with soak.start_engine(GEMMA, GEMMA_HEAD, tp=1) as engine:
        yield engine
    eventually(lambda: held() <= before, PROMPTLY)


def test_each_replica_has_its_own_driver_and_ranks(pair):
    status = pair.status()
    assert [(rank.replica, rank.rank) for rank in status.ranks] == [(0, 0), (1, 0)]
    pids = {*status.driver_pids, *(rank.pid for rank in status.ranks)}
    assert len(alive(map(psutil.Process, pids))) == 4


def test_sixteen_streams_outlast_faults_of_every_part_also_in_recovery(pair):
    with soak.Streams(pair, tokens=100) as streams:
        saboteur = soak.Saboteur(pair, streams, seed=0)
        for faults in [("kill", "rank"), ("kill", "driver")], [("kill", "replica")]:
            saboteur.await_health()
            for fault in faults:
                saboteur.strike(*fault)
        saboteur.strike("pause", "driver")
        saboteur.await_health()
    assert any(streams.resumptions) and pair.status().restarts >= 2


def test_an_update_reaches_every_replica_and_the_drivers_that_come_later(pair, tmp_path):
    folder = tuned(GEMMA, tmp_path / "tuned")
    with dist_specdec.start(folder, runtime="local", dtype="bfloat16") as alone:
        expected = answers(alone)
    old = pair.status().fingerprint
    with pytest.raises(CheckpointError):
        pair.update_weights(GEMMA_HEAD)
    assert answers(pair) != expected

    pair.update_weights(folder)
    status = pair.status()
    assert {replica.fingerprint for replica in status.replicas} == {status.fingerprint} != {old}
    assert answers(pair) == expected
    for pid in status.driver_pids:
        inflict("kill", psutil.Process(pid))
    assert answers(pair) == expected

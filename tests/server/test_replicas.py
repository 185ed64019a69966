"""One server over several replicas, and what the commands show of them. Drivers are scripted."""

import json
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from dist_specdec import Engine, EngineError
from dist_specdec.cli import named
from dist_specdec.results import RankInfo, Status
from tests.cli.conftest import run  # noqa: F401  (a fixture)
from tests.server.servers import COMPLETIONS, ScriptedDriver, scripted
from tests.support import GEMMA

pytestmark = pytest.mark.timeout(60)

READY = Status("ready", [], 1.0, 0, 0, 0, 0.0, 4096, 2, None)
STUCK = replace(READY, silent_ranks=[1])
RECOVERING = replace(READY, state="recovering")
FAILED = replace(READY, state="failed", error="rank 0 (pid 4242 on node7) died")


@pytest.fixture
def fleet(plan_with):
    with scripted(plan_with(replicas=2, max_batch=2, max_queue=3)) as client:
        yield client


def test_health_is_good_while_any_replica_can_serve_and_shows_each(fleet):
    for state, silent, replicas, expected in [
        ("ready", [], [READY, READY], ["ready", "ready", "ready"]),
        ("ready", [1], [STUCK, READY], ["ready", "stuck", "ready"]),
        ("ready", [], [READY, RECOVERING], ["ready", "ready", "recovering"]),
        ("ready", [], [FAILED, READY], ["ready", "failed", "ready"]),
        ("ready", [3], [RECOVERING, STUCK], ["stuck", "recovering", "stuck"]),
        ("recovering", [], [FAILED, RECOVERING], ["recovering", "failed", "recovering"]),
        ("failed", [], [FAILED, FAILED], ["failed", "failed", "failed"]),
    ]:
        fleet.driver.become(state=state, silent_ranks=silent, replicas=replicas)
        whole, *each = expected
        shown = [{"status": name, "silent_ranks": [1] * (name == "stuck")} for name in each]
        assert fleet.ask("/health", key=None) == (
            200 if whole == "ready" else 503,
            {"status": whole, "silent_ranks": silent, "replicas": shown},
        )
        metrics = fleet.metrics()
        assert metrics["healthy"] == (whole == "ready")
        states = {key[1:]: value for key, value in metrics.items() if key[0] == "replica_state"}
        assert [key for key, value in states.items() if value] == [("0", each[0]), ("1", each[1])]
        assert len(states) == 12


def test_metrics_are_of_the_whole_engine_and_of_each_replica(fleet):
    first = replace(READY, running=2, waiting=3, kv_usage=0.5, restarts=1)
    second = replace(STUCK, running=1, waiting=4, kv_usage=0.25, restarts=5)
    balance = {"expert_imbalance": 1.25, "expert_copies": 9}
    whole = {"running": 3, "waiting": 7, "kv_usage": 0.5, "restarts": 6, "silent_ranks": [3]}
    fleet.driver.become(**whole, **balance, replicas=[replace(first, **balance), second])
    metrics = fleet.metrics()
    for name, expected in {
        "running": [3, 2, 1],
        "waiting": [7, 3, 4],
        "kv_usage_ratio": [0.5, 0.5, 0.25],
        "restarts_total": [6, 1, 5],
        "silent_ranks": [1, 0, 1],
        "expert_imbalance_ratio": [1.25, 1.25, 0],
        "expert_copies_total": [9, 9, 0],
    }.items():
        assert [metrics[name], *(metrics[f"replica_{name}", each] for each in "01")] == expected


def test_the_server_has_room_for_every_replicas_batch_and_queue(fleet):
    status, body = fleet.ask(COMPLETIONS, {"prompt": "a", "n": 11})
    assert (status, body["error"]["code"]) == (400, "invalid_value")
    with fleet.complete("a", n=10, stream=True):
        assert len(fleet.driver.open) == 10
        assert fleet.ask(COMPLETIONS, {"prompt": "a"})[0] == 429


def test_a_stop_ends_the_wait_for_a_driver_that_is_being_replaced(plan_with, monkeypatch):
    replaced = threading.Event()

    def plan():
        client.server.stop()
        replaced.wait()

    with scripted(plan_with(), load=False) as client:
        monkeypatch.setattr(client.driver, "plan", plan)
        try:
            assert client.server.load(lambda share: None) is None
        finally:
            replaced.set()


def test_the_server_ends_only_when_every_replica_has_failed(fleet, monkeypatch):
    statuses = iter(
        [
            replace(READY, replicas=[FAILED, READY]),
            replace(RECOVERING, replicas=[FAILED, RECOVERING]),
            replace(FAILED, error="all have failed", replicas=[FAILED, FAILED]),
        ]
    )
    monkeypatch.setattr(fleet.driver, "status", lambda: next(statuses))
    with pytest.raises(EngineError, match="all have failed"):
        fleet.server.run()


def test_status_shows_each_replica_with_its_ranks_and_driver(run, plan_with, monkeypatch):  # noqa: F811
    def replica(status, index):
        rank = RankInfo(0, "target", f"n{index}", 20 + index, "cpu", "native", 1, 0, replica=index)
        return replace(status, ranks=[rank], driver_pids=[10 + index])

    driver = ScriptedDriver(plan_with())
    monkeypatch.setattr(named, "connect", lambda *_: Engine(driver, ExitStack()))
    first, second = replica(FAILED, 0), replica(replace(READY, running=2, silent_ranks=[0]), 1)
    driver.become(running=2, max_seq_len=99, replicas=[first, second])
    assert run("status", "chat")[:2] == (
        0,
        "chat: ready\n"
        "2 running, 0 waiting, KV 0% full, 0 restarts, up to 99 tokens a sequence\n"
        f"replica 0: failed ({FAILED.error}), 0 running, 0 waiting, KV 0% full, 0 restarts\n"
        "  rank 0: target on n0, pid 20, cpu\n"
        "  driver: pid 10\n"
        "replica 1: ready, 2 running, 0 waiting, KV 0% full, 0 restarts\n"
        "  rank 0: target on n1, pid 21, cpu\n"
        "  rank 0 is silent\n"
        "  driver: pid 11\n",
    )
    shown = json.loads(run("status", "chat", "--json").out)
    assert [each["driver_pids"] for each in shown["replicas"]] == [[10], [11]]
    driver.become(replicas=[first])
    assert run("status", "chat").out.splitlines()[2:] == [
        "rank 0: target on n0, pid 20, cpu",
        "driver: pid 10",
    ]


def test_plan_says_what_all_replicas_need(run):  # noqa: F811
    plan = "plan", "--target", GEMMA, "--tp=2", "--threads=4", "--device=cuda"
    one = json.loads(run(*plan, "--json").out)
    assert json.loads(run(*plan, "--json", "--replicas=3").out) == one | {"replicas": 3}
    weights = 3 * sum(rank["target_bytes"] for rank in one["ranks"]) / 2**20
    alone = run(*plan).out.splitlines()
    (added,) = (line for line in run(*plan, "--replicas=3").out.splitlines() if line not in alone)
    assert added == (
        f"That is one replica. 3 replicas need 6 ranks, 6 GPUs, 24 CPUs and {weights:.1f} MiB for "
        f"weights in all. They run {3 * one['batch']} sequences of that length at once."
    )

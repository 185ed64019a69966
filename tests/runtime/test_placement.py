"""How long ranks wait for Ray's resources, and what the user hears."""

import logging
import uuid
from types import SimpleNamespace

import pytest
import ray
from ray.util.placement_group import placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_specdec import ConfigError
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.driver.loop import Driver
from dist_specdec.runtime import linked_ranks
from dist_specdec.runtime.ray import reservation
from dist_specdec.runtime.ray.ranks import RayRanks
from tests.builders import plan
from tests.runtime.faults import PROMPTLY, eventually, within
from tests.support import GEMMA

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]

FIRST, LATER = 0.2, 0.6
TOO_MUCH = {"tp": 2, "threads": 4}  # for the one CPU of an embedded Ray


@pytest.fixture(autouse=True)
def short_defaults(monkeypatch):
    assert (reservation._FIRST_START_S, reservation._REPLACEMENT_S) == (15, 600)
    monkeypatch.setattr(reservation, "_FIRST_START_S", FIRST)
    monkeypatch.setattr(reservation, "_REPLACEMENT_S", LATER)
    monkeypatch.setattr(reservation, "SLOW_S", FIRST / 2)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def states(name):
    return [each["state"] for each in placement_group_table().values() if each["name"] == name]


def refusal(ranks, progress=lambda share: None):
    with pytest.raises(ConfigError, match="placement_timeout") as caught:
        ranks.start(progress)
    ranks.stop()
    return str(caught.value)


@pytest.mark.parametrize(
    ("history", "given", "waited"),
    [
        ("none", None, FIRST),
        ("a lost rank", None, LATER),
        ("a lost driver", None, LATER),
        ("a lost driver's group", None, LATER),
        ("a lost rank", 0.4, 0.4),
    ],
)
def test_the_demand_stands_for_as_long_as_the_wait(history, given, waited, name, caplog):
    laid = plan(GEMMA, placement_timeout=given, **TOO_MUCH)
    ranks, seen = RayRanks(laid, None, name, replacing=history == "a lost driver"), []
    if history == "a lost rank":
        ranks.drop(RankLost("rank 0 died", [0]))
    elif history == "a lost driver's group":
        ray.util.placement_group([{"CPU": 4}] * 2, name=name)

    message = refusal(ranks, lambda _: seen.extend(states(name)))
    assert message.startswith("Ray cannot place 2 ranks: wanted 8 CPU (4 for each rank), available")
    assert f"gave up after {waited} s" in message
    assert (set(seen), states(name)) == ({"PENDING"}, ["REMOVED"])
    assert len([each for each in caplog.records if each.levelno == logging.WARNING]) <= 1
    assert waited == FIRST or f"Waiting up to {waited} s" in caplog.text


def test_the_counts_allow_for_replicas():
    message = refusal(RayRanks(plan(GEMMA, replicas=3, **TOO_MUCH), None))
    assert "2 ranks for one of 3 replicas: wanted 8 CPU (4 for each rank, 24 for all" in message


def test_a_node_that_comes_at_the_last_moment_has_time_to_start_its_rank(monkeypatch):
    waiting = reservation.Reservation(plan(GEMMA, placement_timeout=600), {"CPU": 1}, "", True)
    now = 0
    monkeypatch.setattr(reservation, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(waiting, "is_placed", lambda: now > 598)
    waiting.begin_wait()
    with pytest.raises(ConfigError, match=r"no process for rank 0.* gave up after 718 s"):
        for now in range(1000):  # noqa: B007
            waiting.keep_waiting([0], patience=120)
    assert now == 719


def test_closing_ends_the_wait(name):
    laid = plan(GEMMA, placement_timeout=3600, **TOO_MUCH)
    ranks = RayRanks(laid, None, name)
    driver = Driver(laid, ranks)
    eventually(lambda: states(name))
    with within(PROMPTLY):
        driver.close()
    ranks.release()
    assert (driver.status().state, states(name)) == ("closed", ["REMOVED"])


def test_a_rank_whose_predecessor_still_holds_its_bundle_is_waited_for_and_is_no_loss(
    name, monkeypatch, tmp_path
):
    monkeypatch.setattr(linked_ranks, "_MIN_PATIENCE_S", FIRST)
    group = ray.util.placement_group([{"CPU": 0.001}], name=name)
    there = PlacementGroupSchedulingStrategy(group, 0)
    holder = ray.remote(type("Holder", (), {})).options(num_cpus=0.001, scheduling_strategy=there)
    predecessor = holder.remote()
    ray.get(predecessor.__ray_ready__.remote())
    message = refusal(RayRanks(plan(GEMMA, step_timeout=FIRST), str(tmp_path), name))
    assert "no process for rank 0" in message and f"gave up after {LATER} s" in message

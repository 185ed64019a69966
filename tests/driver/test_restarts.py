"""`max_restarts` ends a crash loop, over replaced drivers too, and health earns restarts back."""

import pytest

from dist_specdec import EngineError
from dist_specdec.driver import restarts
from dist_specdec.driver.restarts import EARN_BACK_S
from tests.driver.breakdowns import PATIENCE, KeptLedger, died
from tests.runtime.faults import eventually


def stay_healthy(engine, seconds):
    engine.clock.now += seconds
    assert engine.submit(2).is_unchanged


def test_if_every_load_fails_the_start_does(rig):
    engine = rig()
    engine.ranks.load_fault = died
    with pytest.raises(EngineError, match=r"rank 1 died; max_restarts \(3\) is used up"):
        engine.go().driver.wait_until_ready(PATIENCE)
    assert (engine.ranks.starts, engine.status().restarts) == (4, 3)


def test_each_healthy_stretch_earns_one_restart_back_and_none_is_saved_up(rig):
    engine = rig(max_restarts=2).go()
    for _ in range(3):
        stay_healthy(engine, EARN_BACK_S)
    for _ in range(2):
        assert engine.lose_once().is_unchanged
    for _ in range(3):
        stay_healthy(engine, EARN_BACK_S)
        assert engine.lose_once().is_unchanged
    stay_healthy(engine, EARN_BACK_S - 10)
    assert "max_restarts (2) is used up" in str(engine.lose_once().error)
    assert (engine.status().state, engine.status().restarts) == ("failed", 5)


def test_time_spent_loading_earns_nothing(rig):
    engine = rig(max_restarts=1).go()

    def slow_load():
        engine.clock.now += 2 * EARN_BACK_S

    engine.ranks.load_fault = slow_load
    assert engine.lose_once().is_unchanged
    assert "is used up" in str(engine.lose_once().error)


def test_a_replaced_driver_is_a_restart_and_inherits_what_was_earned(rig):
    ledger = KeptLedger()
    first = rig(ledger=ledger, max_restarts=2).go()
    assert first.lose_once().is_unchanged and first.lose_once().is_unchanged
    stay_healthy(first, EARN_BACK_S)

    second = rig(ledger=ledger, max_restarts=2)  # the first never knew that it was lost
    assert second.driver.wait_until_ready(0)
    assert (second.status().state, second.status().restarts) == ("recovering", 3)
    waiting = second.submit(1)
    second.go()
    assert waiting.is_unchanged

    third = rig(ledger=ledger, max_restarts=2).go()
    assert (third.status().state, third.status().restarts) == ("failed", 3)
    with pytest.raises(EngineError, match=r"driver was lost; max_restarts \(2\) is used up"):
        third.driver.wait_until_ready(PATIENCE)
    assert third.ranks.starts == 0


def test_the_successor_of_a_driver_that_never_was_ready_is_loading(rig):
    ledger = KeptLedger()
    rig(ledger=ledger)
    second = rig(ledger=ledger)
    assert not second.driver.wait_until_ready(0)
    assert (second.status().state, second.status().restarts) == ("loading", 1)


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_replica_that_has_long_been_failed_gets_one_more_try(rig, monkeypatch, max_restarts):
    ledger = KeptLedger()
    first = rig(ledger=ledger, max_restarts=max_restarts).go()
    while first.lose_once().is_unchanged:
        pass
    first.driver.close()
    monkeypatch.setattr(restarts, "EARN_BACK_S", 0.01)
    too_soon = rig(ledger=ledger, max_restarts=max_restarts).go()
    assert too_soon.status().state == "failed"
    eventually(lambda: ledger.saved.spent < max_restarts)

    monkeypatch.setattr(restarts, "EARN_BACK_S", EARN_BACK_S)
    later = rig(ledger=ledger, max_restarts=max_restarts).go()
    assert later.submit(2).is_unchanged and later.status().restarts == max_restarts + 1
    assert "is used up" in str(later.lose_once().error)

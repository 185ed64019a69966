"""A request that crashes a rank fails alone, and one that does not is never blamed."""

import copy
import random
from itertools import pairwise

import pytest

from dist_specdec import EngineError, RequestError
from dist_specdec.driver.restarts import EARN_BACK_S
from tests.driver.breakdowns import KeptLedger, died, raised
from tests.runtime.faults import eventually

BAD = 13  # the seed of the request that crashes
MOST_EXCUSED = 6  # restarts beyond `max_restarts`, as the manual says
WHEN = {
    "always": lambda row, rows: True,
    "in its prefill": lambda row, rows: row.touches(100),
    "deep in decoding": lambda row, rows: row.touches(200),
    "in any round with drafts": lambda row, rows: row.work.chain > 0,
    "only in a batch": lambda row, rows: row.touches(200) and len(rows) > 1,
    "only alone": lambda row, rows: row.work.end > 200 and len(rows) == 1,
}


def crashing(when, loss=died, seeds=(BAD,)):
    return lambda rows: any(r.seed in seeds and when(r, rows) for r in rows) and loss()


def submit_bad(engine, seed=BAD, **params):
    return engine.submit(seed, **{"length": 150, "max_tokens": 300, **params})


def is_convicted(call):
    return type(call.error) is RequestError and "crashes a rank" in str(call.error)


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize(("loss", "restarts"), [(raised, 2), (died, 3)])
@pytest.mark.parametrize("when", WHEN)
def test_it_fails_alone_and_its_retries_are_refused(rig, when, loss, restarts, place):
    engine = rig()
    engine.ranks.fault = crashing(WHEN[when], loss)
    others = [engine.submit(seed, 150) for seed in range(1, 1 + place)]
    bad = submit_bad(engine)
    others += [engine.submit(seed, 150) for seed in range(1 + place, 5)]
    engine.go()
    assert is_convicted(bad) and "rank 1" in str(bad.error)
    assert all(call.is_unchanged for call in others)
    for _ in range(5):
        with pytest.raises(RequestError, match="crashed a rank"):
            submit_bad(engine)
    assert engine.submit(20).is_unchanged
    status = engine.status()
    assert (status.state, status.restarts) == ("ready", restarts)
    assert (status.running, status.waiting, status.kv_usage) == (0, 0, 0)


@pytest.mark.parametrize("loss", [raised, died])
def test_bystanders_wait_for_a_few_steps_and_then_share_their_steps_again(rig, loss):
    def run(fault):
        engine = rig()
        engine.ranks.fault = fault
        began = engine.clock.now
        others = [engine.submit(seed, 400) for seed in range(1, 5)]
        submit_bad(engine)
        engine.go()
        assert all(call.is_unchanged for call in others)
        pause = max(after - before for call in others for before, after in pairwise(call.times))
        return max(call.times[-1] for call in others) - began, pause

    undisturbed, _ = run(lambda rows: None)
    disturbed, pause = run(crashing(WHEN["deep in decoding"], loss))
    assert undisturbed > 2  # simulated seconds, so one request after another would take 6 more
    assert disturbed - undisturbed < 1 and pause < 0.5


@pytest.mark.parametrize("loss", [raised, died])
@pytest.mark.parametrize("depths", [(200, 200), (200, 206), (100, 230), (170, 170, 170, 170, 180)])
def test_several_at_once_each_fail_alone(rig, loss, depths):
    engine = rig()
    depth_of = dict(enumerate(depths, BAD))
    engine.ranks.fault = crashing(lambda row, _: row.touches(depth_of[row.seed]), loss, depth_of)
    others = [engine.submit(seed, 400) for seed in range(1, 5)]
    bad = [submit_bad(engine, seed) for seed in depth_of]
    engine.go()
    assert all(map(is_convicted, bad)) and all(call.is_unchanged for call in others)


@pytest.mark.parametrize("loss", [raised, died])
def test_three_of_them_ahead_of_all_others_each_fail_alone(rig, loss):
    engine = rig(max_batch_tokens=512)
    seeds = range(BAD, BAD + 3)
    engine.ranks.fault = crashing(WHEN["always"], loss, seeds)
    bad = [engine.submit(seed) for seed in seeds]
    others = [engine.submit(seed, 200) for seed in range(1, 5)]
    engine.go()
    assert all(map(is_convicted, bad)) and all(call.is_unchanged for call in others)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch": 1},
        {"max_batch": 2},
        {"max_batch": 5},
        {"blocks": 32, "drafter": None},
        {"blocks": 72, "windows": (None, 32), "drafter": "model", "chain": "auto"},
        {"max_batch_tokens": 3, "drafter": "dflash"},
        {"tree": 12},
    ],
    ids=str,
)
@pytest.mark.parametrize("loss", [raised, died])
def test_a_trial_finds_room_in_a_full_engine(rig, loss, options):
    engine = rig(**options)
    engine.ranks.fault = crashing(lambda row, _: row.touches(505), loss)
    others = [engine.submit(seed, 200) for seed in range(1, 5)]
    bad = submit_bad(engine, length=495, max_tokens=16)
    others += [engine.submit(seed, 100) for seed in range(5, 9)]
    engine.go()
    assert is_convicted(bad) and all(call.is_unchanged for call in others)


@pytest.mark.parametrize(
    "fault",
    [
        lambda rows: len(rows) >= 3 and any(row.seed == 1 for row in rows) and died(),
        lambda rows: {2, 4} <= {row.seed for row in rows} and raised(),
        lambda rows: len(rows) >= 4 and died(),
    ],
    ids=["beside two others", "a pair", "any four"],
)
def test_requests_that_crash_only_together_take_turns_and_none_is_blamed(rig, fault):
    ledger = KeptLedger()
    engine = rig(ledger=ledger)
    engine.ranks.fault = fault
    calls = [engine.submit(seed, 100) for seed in range(1, 6)]
    engine.go()
    assert all(call.is_unchanged for call in calls)
    assert max(call.times[2] for call in calls) < min(call.times[-1] for call in calls)

    engine.ranks.fault = lambda rows: None
    engine.ranks.may_step.clear()
    later = [engine.submit(seed, 100) for seed in range(6, 11)]
    engine.go()
    assert all(call.is_unchanged for call in later)
    assert len(max(engine.ranks.steps[-30:], key=len)) == 5 and ledger.saved.spent == 0


def test_the_engine_outlasts_any_number_of_them_while_it_serves_others(rig):
    engine = rig().go()
    seeds = range(BAD, BAD + 10)
    engine.ranks.fault = crashing(WHEN["always"], died, seeds)
    for seed in seeds:
        assert is_convicted(submit_bad(engine, seed))
        assert engine.submit(1).is_unchanged
    assert engine.status().restarts == 30


def test_a_sampled_request_is_refused_with_any_seed_once_two_have_crashed(rig):
    engine = rig()
    engine.ranks.fault = crashing(WHEN["always"], died, range(BAD, 99))
    same = {"prompt": [5, 6, 7], "temperature": 1.0}
    first = engine.submit(BAD, **same)
    engine.go()
    assert is_convicted(first)
    assert engine.submit(1, **same).is_unchanged  # its seed may have been the cause
    engine.ranks.may_step.clear()
    retries = [engine.submit(seed, **same) for seed in range(BAD + 1, BAD + 9)]
    engine.go()
    assert all(map(is_convicted, retries))
    with pytest.raises(RequestError, match="crashed a rank"):
        engine.submit(98, **same)
    assert engine.status().restarts == 6

    engine.clock.now += EARN_BACK_S
    engine.ranks.fault = lambda rows: None  # as when memory was short
    assert engine.submit(BAD, **same).is_unchanged


@pytest.mark.parametrize("retry", ["after cancelling", "before cancelling", "with another seed"])
@pytest.mark.parametrize(("loss", "restarts"), [(raised, 2), (died, 3)])
@pytest.mark.parametrize("when", ["always", "deep in decoding"])
def test_it_fails_alone_if_its_client_retries_in_every_restart(rig, when, loss, restarts, retry):
    engine = rig()
    engine.ranks.fault = crashing(WHEN[when], loss, range(BAD, 99))
    others = [engine.submit(seed, 400) for seed in range(1, 5)]
    tries = [submit_bad(engine, temperature=1.0)]

    def time_out():
        last = tries[-1]
        if engine.ranks.starts == 1 or last.over.is_set():
            return
        if retry != "before cancelling":
            last.cancel()
        seed = last.seed + (retry == "with another seed")
        tries.append(submit_bad(engine, seed, prompt=last.prompt, temperature=1.0))
        last.cancel()

    engine.ranks.load_fault = time_out
    engine.go()
    assert all(call.is_unchanged for call in others) and is_convicted(tries[-1])
    assert (len(tries), engine.status().restarts) == (restarts, restarts)


def test_an_innocent_retry_shares_its_steps_until_it_nears_the_lost_rows(rig):
    engine = rig()
    engine.ranks.fault = crashing(lambda row, _: row.touches(300) and not retries, raised)
    first, retries = engine.submit(BAD, 400), []

    def time_out():
        if engine.ranks.starts == 2:
            first.cancel()
            engine.ranks.steps.clear()
            retries.extend([engine.submit(1, 480), engine.submit(BAD, 400)])

    engine.ranks.load_fault = time_out
    engine.go()
    eventually(lambda: len(retries) == 2)
    assert all(call.is_unchanged for call in retries)
    early = [s for s in engine.ranks.steps if any(r.seed == BAD and r.touches(150) for r in s)]
    assert early and all(len(rows) == 2 for rows in early)


def test_a_new_driver_is_not_charged_for_a_trial_that_was_under_way(rig):
    ledger, successors = KeptLedger(), []
    first = rig(ledger=ledger).go()
    assert first.lose_once().is_unchanged

    def replace_driver():
        if first.ranks.starts == 4:  # after that loss, the request's own, and a strike
            successors.append(rig(ledger=copy.copy(ledger)))

    first.ranks.load_fault = replace_driver
    first.ranks.fault = crashing(WHEN["always"])
    assert is_convicted(submit_bad(first))
    (second,) = successors
    assert second.go().submit(2).is_unchanged
    assert "is used up" in str(second.lose_once().error)


def test_an_old_conviction_does_not_make_a_kill_from_outside_the_requests_fault(rig):
    engine = rig(ledger=KeptLedger()).go()
    engine.ranks.fault = crashing(WHEN["always"])
    assert is_convicted(submit_bad(engine))
    engine.clock.now += EARN_BACK_S
    kills = [died()]
    engine.ranks.fault = lambda rows: kills and rows[0].seed == BAD and kills.pop()
    assert submit_bad(engine).is_unchanged and not kills


def test_another_replica_needs_no_trial_of_its_own(rig):
    ledger = KeptLedger()
    for engine, restarts in (rig(ledger=ledger), 3), (rig(ledger=ledger.replica()), 1):
        engine.ranks.fault = crashing(WHEN["deep in decoding"])
        other, bad = engine.submit(1, 200), submit_bad(engine)
        engine.go()
        assert is_convicted(bad) and other.is_unchanged
        assert engine.status().restarts == restarts


def test_a_replica_that_such_requests_leave_gets_its_restarts_back_from_their_trials(rig):
    ledger, calls = KeptLedger(), {}
    left, judge = rig(ledger=ledger), rig(ledger=ledger.replica()).go()
    seeds = range(BAD, BAD + 6)
    judge.ranks.fault = crashing(WHEN["deep in decoding"], died, seeds)

    def lose_and_move(rows):  # as a client does when it sees its replica recovering
        if lost := judge.ranks.fault(rows):
            calls[rows[-1].seed].cancel()
        return lost

    left.ranks.fault = lose_and_move
    for seed in seeds:
        left.ranks.may_step.clear()
        calls[seed] = submit_bad(left, seed)
        left.go()
        assert calls[seed].error is None
        assert is_convicted(submit_bad(judge, seed)) and judge.submit(1).is_unchanged
    assert left.submit(1).is_unchanged and left.status().restarts == 6


def test_a_suspect_can_be_cancelled_and_leaves_nothing_running(rig):
    engine = rig()
    bad = submit_bad(engine)

    def fault(rows):
        if engine.ranks.starts == 3 and engine.ranks.age == 1:  # it waits for its retrial
            bad.cancel()
        return crashing(WHEN["always"])(rows)

    engine.ranks.fault = fault
    engine.go()
    assert bad.error is None and bad.deltas[-1].finish_reason == "cancelled"
    assert engine.submit(1).is_unchanged
    assert (len(engine.ranks.steps[-1]), engine.status().kv_usage) == (1, 0)


@pytest.mark.parametrize("loss", [raised, died])
@pytest.mark.parametrize("requests", [1, 16])
def test_if_every_step_fails_the_engine_ends_and_no_request_is_blamed(rig, loss, requests):
    engine = rig()
    engine.ranks.fault = lambda rows: loss()
    calls = [engine.submit(seed) for seed in range(1, 1 + requests)]
    engine.go()
    for call in calls:
        assert type(call.error) is EngineError and "max_restarts (3) is used up" in str(call.error)
    assert (engine.status().state, engine.status().restarts) == ("failed", 3)


@pytest.mark.parametrize("life", [1, 2, 3, 5, 8, 12, 17, 25, 40])
@pytest.mark.parametrize("requests", [4, 16, 32])
def test_ranks_that_always_die_young_end_the_engine_and_no_request_is_blamed(rig, life, requests):
    engine = rig(max_batch=requests, max_batch_tokens=256)
    engine.ranks.fault = lambda rows: engine.ranks.age == life and died()
    calls = [engine.submit(seed, 400, length=8) for seed in range(1, 1 + requests)]
    engine.go()
    assert [type(call.error) for call in calls] == [EngineError] * requests
    assert engine.status().restarts <= 3 + MOST_EXCUSED


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("loss", [raised, died])
def test_if_every_clients_request_crashes_the_convictions_end_with_the_engine(rig, loss, at_once):
    engine = rig(max_batch=32, max_batch_tokens=1024)
    engine.ranks.fault = lambda rows: any(row.touches(40) and row.seed for row in rows) and loss()
    calls = [engine.submit(seed) for seed in range(1, 33 if at_once else 2)]
    engine.go()
    while is_convicted(calls[-1]):
        calls.append(engine.submit(len(calls) + 1))
    convictions = sum(map(is_convicted, calls))
    assert convictions == 3 or (at_once and loss is died and 0 < convictions < 3)
    assert engine.status().state == "failed"
    assert engine.status().restarts <= 3 + MOST_EXCUSED


def test_two_hundred_kills_also_during_and_right_after_recovery_convict_nobody(rig):
    engine, rng = rig(None, max_restarts=200, max_batch=16), random.Random(0)
    left, due = 200, 10

    def kill():
        nonlocal left, due
        left -= 1
        due = rng.choice([rng.randrange(6), rng.randrange(6), rng.randrange(20), rng.randrange(70)])
        return died()

    def fault(rows):
        if left and sum(not call.over.is_set() for call in calls) < 16:
            calls.append(engine.submit(len(calls) + 1, 60))
        return left and engine.ranks.age == due and kill()

    engine.ranks.fault = fault
    engine.ranks.load_fault = lambda: left and rng.random() < 0.1 and kill()
    calls = [engine.submit(seed, 60) for seed in range(1, 17)]
    engine.go()
    for call in calls:  # which grows
        assert call.is_unchanged, call.error
    assert (engine.status().state, engine.status().restarts) == ("ready", 200)

"""A grammar whose masks are slow sits out steps, which changes no request's output."""

import itertools
import threading

import pytest

from dist_specdec import RequestError
from dist_specdec.driver.scheduler import Scheduler, lacks_mask
from dist_specdec.text.grammar import Grammar
from dist_specdec.text.mask_budget import MaskBudget
from tests.builders import local
from tests.client.test_structured import random_requests
from tests.runtime.faults import eventually
from tests.support import GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.timeout(120)

LIST = {"json_schema": {"type": "array", "items": {"type": "null"}, "minItems": 3}, "max_tokens": 9}


@pytest.fixture(scope="module")
def engine():
    small = {"kv_cache_memory": "1.7MB", "max_seq_len": 90, "max_batch_tokens": 24}
    with local(GEMMA, draft=GEMMA_HEAD, chain=3, **small) as engine:
        yield engine


def stall_masks(monkeypatch, fails=False):
    """Have each mask after a request's first token count as slow, and wait for the gate."""
    entered, gate, mask = threading.Event(), threading.Event(), Grammar._mask

    def stalled(self, place):
        if not self._answer:
            return mask(self, place)
        entered.set()
        gate.wait()
        return None if fails else mask(self, place)

    monkeypatch.setattr(MaskBudget, "is_spent", True)
    monkeypatch.setattr(Grammar, "_mask", stalled)
    return entered, gate


def test_others_begin_and_finish_while_a_mask_is_worked_out(engine, monkeypatch):
    expected = [engine.generate("A", **params).token_ids for params in (LIST, {"max_tokens": 20})]
    entered, gate = stall_masks(monkeypatch)
    try:
        slow, cancelled = (engine.stream("A", **LIST) for _ in range(2))
        entered.wait()
        assert engine.generate("A", max_tokens=20).token_ids == expected[1]
        cancelled.cancel()
        assert list(cancelled)[-1].finish_reason == "cancelled"
    finally:
        gate.set()
    assert list(slow)[-1].result.token_ids == expected[0]


def test_a_slow_mask_that_fails_ends_its_own_request(engine, monkeypatch):
    entered, gate = stall_masks(monkeypatch, fails=True)
    try:
        slow = engine.stream("A", **LIST)
        entered.wait()
        assert engine.generate("A", max_tokens=5).error is None
    finally:
        gate.set()
    with pytest.raises(RequestError, match="json_schema failed"):
        list(slow)
    assert engine.status().running == 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_preempted_request_that_lacks_its_mask_holds_up_no_queue(engine, monkeypatch, fails):
    expected = engine.generate("A", **LIST).token_ids
    schedule = Scheduler.schedule

    def preempting(self, allowed=None):
        if self.running and lacks_mask(self.running[-1].generation):
            self.preempt_one(sparing=())
        return schedule(self, allowed)

    monkeypatch.setattr(Scheduler, "schedule", preempting)
    entered, gate = stall_masks(monkeypatch, fails)
    try:
        slow = engine.stream("A", **LIST)
        entered.wait()
        eventually(lambda: engine.status().waiting)
        assert engine.generate("A", max_tokens=5).error is None
    finally:
        gate.set()
    if fails:
        with pytest.raises(RequestError, match="json_schema failed"):
            list(slow)
    else:
        assert list(slow)[-1].result.token_ids == expected


def test_a_grammar_that_takes_no_drafts_is_offered_none(engine, monkeypatch):
    usual = engine.generate("A", **LIST)
    monkeypatch.setattr(MaskBudget, "is_spent", True)
    slow = engine.generate("A", **LIST)
    assert slow.token_ids == usual.token_ids
    assert usual.stats.reached and not slow.stats.reached


def test_sitting_out_changes_no_token_also_through_preemption(engine, monkeypatch):
    requests = [*random_requests(10), {"prompt": "A class"}, {"prompt": "The for loop"}]
    expected = engine.generate_many(requests, max_tokens=40)
    spend, complete, steps = MaskBudget.spend, Scheduler.complete, itertools.count()

    def preempting(self, *given):
        """Whether pages run out depends on who sits out when, so this does not wait for it."""
        complete(self, *given)
        if next(steps) % 10 == 0:
            self.preempt_one(sparing=())

    monkeypatch.setattr(Scheduler, "complete", preempting)
    monkeypatch.setattr(MaskBudget, "spend", lambda self, seconds: spend(self, 0.005))
    results = engine.generate_many(requests, max_tokens=40)
    assert [r.token_ids for r in results] == [r.token_ids for r in expected]
    assert any(result.stats.preemptions for result in results)

"""A lost rank stalls or fails its peers too, and the driver must name only the cause.

The ranks are threads that run the real service over real links, around a scripted model.
"""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from dist_specdec.driver.interfaces import RankLost
from dist_specdec.parallel.abort import Abort
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import RankInfo
from dist_specdec.runtime import linked_ranks, rank_service
from dist_specdec.runtime.link import LOOPBACK, Listener, dial

pytestmark = pytest.mark.cluster

TIMEOUT = 1
PLAN = SimpleNamespace(options=SimpleNamespace(device="cpu"))


class ScriptedRanks(linked_ranks.LinkedRanks):
    """In `phase`, each rank follows its script: answer, wait, raise, freeze or die."""

    def __init__(self, phase, scripts):
        super().__init__(TIMEOUT)
        self._phase, self._scripts = phase, scripts
        self._ends, self.over, self.goodbyes = {}, threading.Event(), queue.SimpleQueue()

    def spawn(self, progress):
        listeners = [Listener(LOOPBACK, TIMEOUT) for _ in self._scripts]
        for index, listener in enumerate(listeners):
            threading.Thread(target=self._serve, args=(listener, index), daemon=True).start()
        return [listener.endpoint for listener in listeners]

    def load(self, plan, index, *_):
        self._act("loading", index)
        info = RankInfo(index, "target", "here", 100 + index, "cpu", "torch", 1, 0)
        return SimpleNamespace(info=info, step=partial(self._act, "step", index))

    def freeze(self, index):
        self._ends[index].send = lambda message: None

    def _serve(self, listener, index):
        link = self._ends[index] = rank_service.accept_driver(listener)
        self.goodbyes.put(rank_service.serve_rank(link, PLAN, index, 0, 1, lambda: None))

    def _act(self, phase, index, *_):
        script = self._scripts[index] if phase == self._phase else "answer"
        if script == "raise":
            raise RuntimeError("a collective broke")
        if script == "die":
            time.sleep(0.2)  # just after a peer has felt it
            self._ends[index].close()
        if script == "freeze":
            self.freeze(index)
        if script != "answer":
            self.over.wait()
        return StepResult([])


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(linked_ranks, "_MIN_PATIENCE_S", 2)
    monkeypatch.setattr(rank_service.torch, "set_num_threads", lambda count: None)

    def make(phase, scripts):
        ranks = ScriptedRanks(phase, scripts)
        monkeypatch.setattr(rank_service, "Rank", ranks.load)
        stack.callback(ranks.over.set)
        stack.callback(ranks.stop)
        return ranks

    with ExitStack() as stack:
        yield make


@pytest.mark.parametrize(
    ("phase", "scripts", "message"),
    [
        ("step", ["wait", "freeze", "wait"], r"^rank 1 \(.*\) did not answer within step_timeout"),
        ("step", ["answer", "answer", "wait"], r"^rank 2 \(.*\) did not answer"),
        ("step", ["raise", "wait", "die"], r"^rank 2 \(.*\) died"),
        ("step", ["wait", "raise", "wait"], r"^rank 1 \(.*\) failed: .*a collective broke"),
        ("loading", ["raise", "freeze", "wait"], r"^rank 1 fell silent, and a peer failed"),
        ("loading", ["wait", "answer", "freeze"], r"^rank 2 fell silent for 2 s while loading"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else value.partition("^")[0],
)
def test_only_the_rank_at_fault_is_named(script, phase, scripts, message):
    ranks = script(phase, scripts)
    with pytest.raises(RankLost, match=message) as caught:
        ranks.start(lambda share: None)
        ranks.step(Step(), lambda: None)
    assert str(caught.value).count("rank ") == 1
    assert caught.value.ranks == {int(str(caught.value).split()[1])}
    assert caught.value.raised == (scripts == ["wait", "raise", "wait"])


def test_a_step_that_is_aborted_over_a_stalled_heartbeat_cannot_answer():
    with closing(Listener(LOOPBACK, TIMEOUT)) as listener, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, 20)
        driver, link = dial(listener.endpoint, TIMEOUT), accepted.result()
    abort, aborted = Abort(), threading.Event()
    abort.on_set(aborted.set)
    stalled = mock.patch.object(link, "send", side_effect=ConnectionError)
    with stalled, rank_service._Heart(link, abort):
        assert aborted.wait(20)
    with closing(driver), pytest.raises(ConnectionError):
        link.send(StepResult([]))


def test_a_rank_that_freezes_while_idle_is_reported_and_then_given_up(script, monkeypatch):
    monkeypatch.setattr(linked_ranks, "_SILENCE_S", TIMEOUT / 2)
    ranks, reports = script("step", ["answer", "answer"]), set()
    ranks.start(lambda share: None)
    ranks.step(Step(), lambda: None)
    ranks.freeze(1)
    with pytest.raises(RankLost, match=r"^rank 1 \([^)]*\) did not answer within step_timeout"):
        for _ in range(1000):
            ranks.check()
            reports.add(tuple(ranks.silent()))
            time.sleep(0.01)
    assert reports == {(), (1,)}


def test_closing_abandons_a_step_and_its_rank_still_hears_the_goodbye(script):
    ranks, closing = script("step", ["wait"]), threading.Event()

    def progress(share):
        if closing.is_set():
            raise InterruptedError

    ranks.start(progress)
    closing.set()
    with pytest.raises(InterruptedError):
        ranks.step(Step(), lambda: None)
    ranks.stop()
    time.sleep(0.5)  # its heartbeats meet a closed link
    ranks.over.set()
    assert ranks.goodbyes.get(timeout=10) is True

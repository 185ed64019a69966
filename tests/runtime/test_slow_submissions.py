"""Submissions that take long hold up no others: in a pool, in a session and in asyncio."""

import asyncio
import queue
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from dist_specdec import EngineError, RequestError
from dist_specdec.client.streams import AsyncStream
from dist_specdec.config.request import make_request
from dist_specdec.driver.interfaces import Ticket
from dist_specdec.results import Delta, Result
from dist_specdec.runtime.driver_server import _Session
from dist_specdec.runtime.messages import CancelRequest, Output, Raised, Returned, Submit
from dist_specdec.runtime.workers import Workers
from tests.runtime.faults import eventually

pytestmark = pytest.mark.timeout(60)

SLOW, QUICK, REFUSED = ([token] for token in range(3))


class GatedDriver:
    """It takes a `SLOW` prompt only once the `gate` opens, and leaves it open until cancelled."""

    def __init__(self):
        self.gate, self.cancelled = threading.Event(), []

    def submit(self, request, deliver):
        def end(reason):
            deliver(Delta("", [], finish_reason=reason, result=Result(reason)))

        def cancel():
            self.cancelled.append(request.prompt)
            end("cancelled")

        if request.prompt == REFUSED:
            raise RequestError("no")
        if request.prompt == QUICK:
            end("stop")
            return Ticket(lambda: None, request.prompt)
        self.gate.wait()
        return Ticket(cancel, request.prompt)


class QueueLink:
    """The driver's end of a link. An exception among the `incoming` messages ends it."""

    def __init__(self):
        self.incoming, self.sent = queue.SimpleQueue(), []
        self.send = self.sent.append

    def receive(self):
        if isinstance(message := self.incoming.get(), Exception):
            raise message
        return message

    def close(self):
        pass

    def ids_of(self, kind):
        return [message.call_id for message in self.sent if isinstance(message, kind)]


def test_quick_tasks_keep_their_order_and_a_cancelled_one_never_runs():
    workers, gate, ran = Workers(width=1, patience=60), threading.Event(), []
    workers.submit(gate.wait)
    futures = [workers.submit(ran.append, number) for number in range(100)]
    assert futures[5].cancel()
    gate.set()
    assert isinstance(workers.submit(int, "a").exception(), ValueError)
    assert ran == [number for number in range(100) if number != 5]


def test_a_session_answers_past_slow_submissions_and_still_cancels_them():
    driver, link = GatedDriver(), QueueLink()
    session = threading.Thread(target=_Session(driver, link).run, daemon=True)
    session.start()
    for call_id, prompt in enumerate([*[SLOW] * 20, REFUSED, QUICK]):
        link.incoming.put(Submit(call_id, make_request(prompt, {})))
        if call_id == 19:
            link.incoming.put(CancelRequest(0))
            link.incoming.put(CancelRequest(19))
    eventually(lambda: Returned(21, QUICK) in link.sent and link.ids_of(Raised) == [20])
    assert link.ids_of(Returned) == link.ids_of(Output) == [21]
    driver.gate.set()
    eventually(lambda: len(link.ids_of(Returned)) == 21)
    assert sorted(link.ids_of(Output)) == [0, 19, 21]

    driver.gate.clear()
    link.incoming.put(Submit(22, make_request(SLOW, {})))
    link.incoming.put(ConnectionError())
    session.join()
    assert len(driver.cancelled) == 20
    driver.gate.set()
    eventually(lambda: len(driver.cancelled) == 21)


def test_a_submission_that_gets_no_thread_is_refused_and_the_session_goes_on(monkeypatch):
    class Unstartable(threading.Thread):
        def start(self):
            raise RuntimeError("can't start new thread")

    link = QueueLink()
    threading.Thread(target=_Session(GatedDriver(), link).run, daemon=True).start()
    with monkeypatch.context() as patch:
        patch.setattr("dist_specdec.runtime.workers.threading", SimpleNamespace(Thread=Unstartable))
        link.incoming.put(Submit(0, make_request(QUICK, {})))
        (refusal,) = eventually(lambda: link.sent)
    assert isinstance(refusal.error, EngineError)
    link.incoming.put(Submit(1, make_request(QUICK, {})))
    eventually(lambda: Returned(1, QUICK) in link.sent)
    link.incoming.put(ConnectionError())


def test_slow_asynchronous_submissions_hold_up_neither_others_nor_the_loops_own_threads():
    driver = GatedDriver()

    def first_delta(prompt):
        stream = AsyncStream(partial(driver.submit, make_request(prompt, {})))
        return asyncio.ensure_future(anext(stream))

    async def main():
        slow = [first_delta(SLOW) for _ in range(40)]
        assert (await first_delta(QUICK)).finish_reason == "stop"
        assert await asyncio.to_thread(int, "7") == 7
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)

    try:
        asyncio.run(main())
    finally:
        driver.gate.set()
    eventually(lambda: len(driver.cancelled) == 40)

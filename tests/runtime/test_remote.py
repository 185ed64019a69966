"""The link between a client and a driver in another process, when a call goes wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from dist_specdec import Delta, Engine, EngineError
from dist_specdec.config.request import make_request
from tests.runtime.faults import eventually
from tests.runtime.fleets import InProcess, ScriptedDriver, fleet_of

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def linked():
    process = InProcess(ScriptedDriver)
    with fleet_of(process) as fleet, Engine(fleet, ExitStack()) as engine:
        yield process, fleet, engine


@pytest.fixture
def stall(linked):
    """Makes later submissions wait. Yields an event for their arrival, and one to end the wait."""
    arrived, over = threading.Event(), threading.Event()

    def on_submit(request):
        if request.prompt == "stall":
            arrived.set()
            over.wait()

    linked[0].driver.on_submit = on_submit
    yield arrived, over
    over.set()


def test_an_unexpected_exception_fails_its_own_call_only(linked):
    process, _, engine = linked
    stream = engine.stream("stay")
    process.driver.on_submit = lambda request: 1 / 0
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        engine.generate("raise")
    assert engine.status().max_batch == 8
    [request] = process.driver.open
    request.emit(5)
    request.end()
    assert [delta.token_ids for delta in stream] == [[5], []]


def test_a_slow_submission_does_not_hold_up_a_status(linked, stall):
    (process, fleet, engine), (arrived, over) = linked, stall
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(fleet.submit, make_request("stall", {}), lambda delta: None)
        arrived.wait()
        process.freeze()  # so that no report can stand in for the answer
        process.driver.fingerprint = "fresh"
        assert engine.status().fingerprint == "fresh"
        assert not slow.done()
        over.set()
    assert len(process.driver.open) == 1


def test_a_driver_gone_in_the_middle_of_a_submission_fails_each_request_once(linked, stall):
    (process, fleet, _), (arrived, _) = linked, stall
    accepted, refused = [], []
    fleet.submit(make_request("stay", {}), accepted.append)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(fleet.submit, make_request("stall", {}), refused.append)
        arrived.wait()
        process.is_gone = True
        process.kill()
        with pytest.raises(EngineError, match="the driver"):
            slow.result()
    fleet.close()
    assert ([delta.finish_reason for delta in accepted], refused) == (["error"], [])


def test_deltas_that_overtake_the_answer_wait_for_it(linked):
    process, _, engine = linked
    submit = process.driver.submit

    def hasty(request, deliver):
        ticket = submit(request, deliver)
        process.driver.requests[0].emit(5)
        process.driver.requests[0].end()
        return ticket

    process.driver.submit = hasty
    assert engine.generate("quick").token_ids == [5]


def test_a_message_that_cannot_be_read_ends_the_waits(linked):
    class Unreadable:
        def __reduce__(self):
            return int, ("written by another version",)

    process, _, engine = linked
    stream = engine.stream("stay")
    eventually(lambda: process.driver.open)[0]._deliver(Delta("", [Unreadable()]))
    with pytest.raises(EngineError, match="another version"):
        list(stream)

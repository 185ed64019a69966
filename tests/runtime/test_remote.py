"""The link between a client and a driver in another process, when a call goes wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dist_specdec import Delta, Engine, EngineError, Result
from dist_specdec.config.request import make_request
from dist_specdec.runtime.driver_server import DriverServer
from dist_specdec.runtime.link import LOOPBACK
from dist_specdec.runtime.remote_driver import RemoteDriver

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(60)]


class ScriptedDriver:
    """A request's prompt says what becomes of it."""

    def __init__(self):
        self.open, self.on_stall, self.over = [], None, threading.Event()

    def submit(self, request, deliver):
        if request.prompt == "raise":
            raise ZeroDivisionError("a bug")
        if request.prompt == "stall":
            self.on_stall()
            self.over.wait()
        self.open.append(deliver)
        return lambda: None

    def status(self):
        return SimpleNamespace(max_batch=8)

    def close(self, timeout):
        pass


@pytest.fixture
def linked():
    driver = ScriptedDriver()
    server = DriverServer(driver, LOOPBACK)
    driver.on_stall, proxy = server.close, RemoteDriver(server.endpoint)
    with Engine(proxy, ExitStack()) as engine:
        yield driver, proxy, engine
    driver.over.set()
    proxy.close()
    server.close()


def test_an_unexpected_exception_fails_its_own_call_only(linked):
    driver, _, engine = linked
    stream = engine.stream("stay")
    with pytest.raises(EngineError, match=r"ZeroDivisionError.*a bug"):
        engine.generate("raise")
    assert engine.status().max_batch == 8
    driver.open[0](Delta("x", [5], None, "length", Result("length")))
    assert [delta.token_ids for delta in stream] == [[5]]


def test_a_slow_submission_does_not_hold_up_a_status(linked):
    driver, proxy, engine = linked
    stalled = threading.Event()
    driver.on_stall = stalled.set
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(proxy.submit, make_request("stall", {}), lambda delta: None)
        stalled.wait()
        assert engine.status().max_batch == 8
        assert not slow.done()
        driver.over.set()
    assert len(driver.open) == 1


def test_a_driver_lost_in_the_middle_of_a_submission_fails_each_request_once(linked):
    _, proxy, _ = linked
    accepted, refused = [], []
    proxy.submit(make_request("stay", {}), accepted.append)
    with pytest.raises(EngineError, match="the driver"):
        proxy.submit(make_request("stall", {}), refused.append)
    proxy.close()
    assert ([delta.finish_reason for delta in accepted], refused) == (["error"], [])


def test_a_message_that_cannot_be_read_ends_the_waits(linked):
    class Unreadable:
        def __reduce__(self):
            return int, ("written by another version",)

    driver, _, engine = linked
    stream = engine.stream("stay")
    driver.open[0](Delta("", [Unreadable()]))
    with pytest.raises(EngineError, match="another version"):
        list(stream)

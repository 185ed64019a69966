"""Replicas without Ray: each is a driver in this process, at the end of a real link."""

import contextlib
import threading
from types import SimpleNamespace

from dist_specdec import Delta, EngineError, Result
from dist_specdec.config.plan import Edition
from dist_specdec.driver.interfaces import Ticket
from dist_specdec.results import FailedDelta, RankInfo, Status
from dist_specdec.runtime.driver_server import DriverServer
from dist_specdec.runtime.link import LOOPBACK
from dist_specdec.runtime.replicas.fleet import Fleet

PROMPT_IDS = [7, 8, 9]  # what a scripted driver makes of any prompt


class Scripted:
    """A request on a `ScriptedDriver`, which emits what the test says."""

    def __init__(self, driver, request, deliver):
        self.request, self.is_open = request, True
        self._driver, self._deliver = driver, deliver

    def emit(self, token):
        self._deliver(Delta(f"<{token}>", [token], fingerprint=self._driver.fingerprint))

    def end(self, reason="length", error=None):
        if self.is_open:
            self.is_open = False
            last = FailedDelta("", [], error=error) if error else Delta("", [])
            last.finish_reason, last.result = reason, Result(reason)
            self._deliver(last)


class ScriptedDriver:
    """Stands in for a `Driver`. `on_submit` may raise or wait; all else is set through `become`."""

    def __init__(self):
        self.state, self.fingerprint, self.edition = "ready", "old", Edition()
        self.checksum = "old"
        self.silent_ranks, self.updating, self.variant = [], False, 0
        self.requests, self.on_submit, self.on_change = [], lambda request: None, lambda: None

    @property
    def open(self):
        return [each for each in self.requests if each.is_open]

    def become(self, **changes):
        vars(self).update(changes)
        self.on_change()
        for each in self.open if self.state == "failed" else ():
            each.end("error", EngineError("its restarts are used up"))

    def submit(self, request, deliver):
        self.on_submit(request)
        self.wait_until_ready(0)
        scripted = Scripted(self, request, deliver)
        self.requests.append(scripted)
        return Ticket(lambda: scripted.end("cancelled"), PROMPT_IDS)

    def status(self):
        ranks = [RankInfo(0, "target", "here", 1, "cpu", "torch", 1, 0, checksum=self.checksum)]
        sizes = {"max_seq_len": 64, "max_batch": 8, "running": len(self.open), "waiting": 0}
        shown = {name: vars(self)[name] for name in ("silent_ranks", "fingerprint", "updating")}
        return Status(
            self.state, ranks, 1.0, 0, kv_usage=0.0, error=None, driver_pids=[1], **sizes, **shown
        )

    def plan(self):
        return SimpleNamespace(edition=self.edition, options=SimpleNamespace(step_timeout=60))

    def use_variant(self, index):
        self.variant = index

    def wait_until_ready(self, timeout):
        if self.state == "failed":
            raise EngineError("its restarts are used up")
        return True

    def close(self, timeout):
        pass


class InProcess:
    """A `DriverProcess` whose driver the test kills and starts again, as Ray would."""

    def __init__(self, make_driver):
        self._make_driver, self._is_up = make_driver, threading.Event()
        self.is_gone = False  # for good
        self.restart()

    def restart(self):
        self.server, self.driver = DriverServer(LOOPBACK), self._make_driver()
        self.driver.on_change = self.server.report
        self.server.serve(self.driver)
        self.hangs = False  # it does not even answer its runtime
        self.patience = None  # of the call that waits for it now
        self._is_up.set()

    def kill(self):
        """Its links end with no last word."""
        self._is_up.clear()
        self.server._listener.close()
        self.cut_links()
        self.server.close()

    def replace(self):
        self.kill()
        self.restart()

    def cut_links(self):
        for session in list(self.server._sessions):
            session._link.close()

    def freeze(self):
        self.server.report = lambda: None

    def endpoint(self, patience, closing):
        if self.hangs:
            raise TimeoutError
        while not self._is_up.wait(0.01):
            self.patience = patience
            if self.is_gone:
                raise EngineError("the driver was stopped")
            if closing.is_set():
                raise TimeoutError
        return self.server.endpoint


@contextlib.contextmanager
def fleet_of(*processes, is_starting=True):
    fleet = Fleet(dict(enumerate(processes)), is_starting)
    try:
        fleet.wait_until_attached()
        yield fleet
    finally:
        fleet.close()
        for process in processes:
            process.server.close()

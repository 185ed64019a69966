"""One replica as a client sees it: a link to its driver, dialled again whenever that is lost."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dist_specdec.errors import EngineError, Error
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.messages import Report, SelectVariant
from dist_specdec.runtime.remote_driver import RemoteDriver

log = logging.getLogger(__name__)

SILENT_S = 3  # six missed reports, after which a driver seems frozen
START_S = 120  # for a driver's process to start and name its endpoint
_LAST_CHANCE_S = 2  # the same, for one whose link has stayed silent
_RETRY_S = 0.1
_CLOSE_S = 25  # longer than a dial and its handshake can take


class DriverProcess(Protocol):
    """The process of a replica's driver, which its runtime starts again whenever it dies."""

    def endpoint(self, patience: float, closing: threading.Event) -> Endpoint:
        """Where the driver listens, waiting for it to start if need be.

        Raises `TimeoutError` after `patience` seconds or once `closing` is set, and `EngineError`
        if it will never start again. A process that is known to be restarting has `START_S`.
        """

    def replace(self) -> None:
        """Kill it, so that it is started again."""


class Replica:
    """One replica's driver and its last report, which a thread of its own keeps up to date.

    That thread changes the attributes with `lock` held, and then calls `on_change`.
    """

    def __init__(
        self,
        index: int,
        process: DriverProcess,
        lock: threading.Condition,
        on_change: Callable[[], None],
    ) -> None:
        self.index = index
        self.driver: RemoteDriver | None = None  # while a driver is linked
        self.report: Report | None = None  # that driver's last, or else its predecessor's
        self.unreachable: Error | None = None  # why no driver can be expected
        self.variant = 0  # of the plan, which every new driver must be told
        self.own_requests = 0  # that this client has open here
        self._other_requests = 0  # that other clients had, at the last report
        self._process = process
        self._lock = lock
        self._on_change = on_change
        self._closing = threading.Event()
        self._dialled: RemoteDriver | None = None  # it becomes `driver` with its first report
        self._thread = threading.Thread(target=self._run, name="dist-specdec-link", daemon=True)

    @property
    def failure(self) -> Error | None:
        """Why it will serve no request, if so. One that is being restarted has no failure."""
        return self.report.failure if self.driver and self.report else self.unreachable

    @property
    def is_silent(self) -> bool:
        """Whether its driver seems frozen."""
        return bool(self.driver and time.monotonic() > self.driver.heard_at + SILENT_S)

    @property
    def is_healthy(self) -> bool:
        """Whether it would run a request now."""
        if not (self.driver and self.report) or self.is_silent:
            return False
        return self.report.status.state == "ready" and not self.report.status.silent_ranks

    @property
    def weights(self) -> tuple[str, ...]:
        """What computes its outputs, if known yet. A fingerprint alone only samples the files."""
        if not (self.report and self.report.status.fingerprint):
            return ()
        status = self.report.status
        return status.fingerprint, *(rank.checksum for rank in status.ranks)

    @property
    def load(self) -> int:
        """Its open requests, of all clients."""
        return self.own_requests + self._other_requests

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """End the link, and wait for the thread, which must not outlive the runtime."""
        with self._lock:
            self._closing.set()
            if self._dialled:
                self._dialled.close()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        try:
            patience = START_S
            while driver := self._reach(patience):
                patience = _LAST_CHANCE_S if self._listen(driver) else START_S
        except Error as error:
            self._lose(error)
        except Exception as error:  # whatever ends this thread must end every wait
            log.debug("The link to replica %d failed", self.index, exc_info=True)
            self._lose(EngineError(f"the link to the driver failed: {error}"))

    def _reach(self, patience: float) -> RemoteDriver | None:
        """Dial the driver, and have it replaced if it is frozen. None once the client closes."""
        refusing: Endpoint | None = None
        timeouts = 0
        while not self._closing.is_set():
            try:
                endpoint = self._process.endpoint(patience, self._closing)
                driver = RemoteDriver(endpoint)
            except TimeoutError:
                if self._closing.is_set():
                    break
                if timeouts:  # replacing it has not helped
                    self._lose(EngineError(f"the driver did not start within {patience:g} s"))
                timeouts += 1
                self._process.replace()
            except ConnectionError as error:
                if endpoint == refusing:  # so it has not merely died since it answered
                    self._lose(EngineError(f"cannot attach to the driver: {error}"))
                    self._closing.wait(SILENT_S)
                refusing = endpoint
                self._closing.wait(_RETRY_S)
            else:
                with self._lock:
                    self._dialled = driver
                    if self._closing.is_set():
                        driver.close()
                return driver
            patience = START_S
        return None

    def _listen(self, driver: RemoteDriver) -> bool:
        """Take the driver's messages for as long as its link lasts. True if it ended in silence."""
        if self.variant:
            driver.call(SelectVariant, self.variant)
        try:
            driver.listen(self._take_report)
        except ConnectionError as error:
            log.debug("The link to replica %d ended: %s", self.index, error)
        was_stopped = self.report and self.report.status.state == "closed"
        self._lose(self.failure if was_stopped else None)
        return driver.is_overdue

    def _take_report(self, report: Report) -> None:
        with self._lock:
            self.driver = self._dialled
            self.report = report
            self.unreachable = None
            open_there = report.status.running + report.status.waiting
            self._other_requests = max(0, open_there - self.own_requests)
            self._on_change()

    def _lose(self, reason: Error | None) -> None:
        """Note that there is no driver. Without a `reason`, another is expected."""
        with self._lock:
            self.driver = None
            self.unreachable = reason
            self._on_change()

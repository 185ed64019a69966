"""All of an engine's replicas behind one `DriverApi`."""

import contextlib
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace

from dist_specdec.config.plan import Edition, Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.errors import EngineError
from dist_specdec.results import Status
from dist_specdec.runtime.messages import GetPlan, GetStatus, SelectVariant, UpdateWeights
from dist_specdec.runtime.remote_driver import DriverLost, RemoteDriver
from dist_specdec.runtime.replicas.dispatch import Dispatcher
from dist_specdec.runtime.replicas.flight import Flight
from dist_specdec.runtime.replicas.replica import SILENT_S, DriverProcess, Replica
from dist_specdec.runtime.replicas.summary import engine_status, replica_status

_TICK_S = 0.25  # how soon a driver's silence is acted on
_STATUS_S = 2  # for a driver to give its status, or else its last report stands in
_LAGGARD_S = 0.5  # the same once another has, so that a frozen one cannot fail a health check


class Fleet:
    """The `DriverApi` that a client of an engine on Ray holds, however many replicas it has.

    Requests outlive the loss of any driver. Closing it only disconnects, which cancels this
    client's requests.
    """

    def __init__(self, processes: Mapping[int, DriverProcess], is_starting: bool) -> None:
        """Begin to dial the drivers, which are given by replica.

        `is_starting` says that this client is starting the engine, and not attaching to it.
        """
        self._lock = threading.Condition()  # for all of the client's state; notified on any change
        self._replicas = [
            Replica(index, process, self._lock, self._on_change)
            for index, process in processes.items()
        ]
        self._dispatcher = Dispatcher(self._replicas, self._lock)
        self._is_starting = is_starting
        self._closed = False
        # A dropped stream cancels from a finaliser, which may not take the lock.
        self._cancelled: queue.SimpleQueue[Flight | None] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="dist-specdec-fleet", daemon=True).start()
        for replica in self._replicas:
            replica.start()

    def wait_until_attached(self) -> None:
        """Wait for a driver to answer, and briefly for the rest. Raises why none will."""

        def settled() -> list[bool]:
            return [bool(replica.driver or replica.unreachable) for replica in self._replicas]

        with self._lock:
            self._lock.wait_for(lambda: self._linked() or all(settled()))
            self._lock.wait_for(lambda: all(settled()), SILENT_S)
            if not any(replica.report for replica in self._replicas):
                raise self._replicas[0].unreachable or EngineError("no driver answers")

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        flight = Flight(request, deliver)

        def cancel() -> None:
            flight.cancelled = True
            self._cancelled.put(flight)

        try:
            with self._lock:
                self._refuse_if_closed()
                self._dispatcher.add(flight)
            flight.admitted.result()
        except BaseException:
            cancel()  # after Ctrl-C, a driver may have taken it
            raise
        return cancel

    def status(self) -> Status:
        with self._lock:
            awake = [(each, each.driver) for each in self._replicas if not each.is_silent]
            replies = {replica: driver.call(GetStatus) for replica, driver in awake if driver}
        answered, _ = wait(replies.values(), _STATUS_S, FIRST_COMPLETED)
        if answered:
            answered, _ = wait(replies.values(), _LAGGARD_S)
        with self._lock:
            self._refuse_if_closed()
            if all(replica.unreachable for replica in self._replicas):
                raise EngineError(str(self._replicas[0].unreachable))
            last = {each: each.report.status for each in self._replicas if each.report}
            for replica, reply in replies.items():
                if reply in answered and not reply.exception():
                    last[replica] = reply.result()
            any_one = next(iter(last.values()))  # for the sizes of one that has never answered
            statuses = [replica_status(each, last.get(each, any_one)) for each in self._replicas]
            status = engine_status(statuses, self._dispatcher.unplaced)
            editions = {each.report.edition for each in self._serving() if each.report}
            return replace(status, updating=status.updating or len(editions) > 1)

    def plan(self) -> Plan:
        while True:
            with contextlib.suppress(DriverLost):
                return self._best_driver().call(GetPlan).result()

    def use_variant(self, index: int) -> None:
        for replica in self._replicas:
            if driver := replica.driver:
                with contextlib.suppress(DriverLost):
                    driver.call(SelectVariant, index).result()
            replica.variant = index

    def update_weights(self, target: str | None, draft: str | None) -> None:
        """Update one replica, which may refuse. The others follow it of their own accord."""
        try:
            self._best_driver().call(UpdateWeights, target, draft).result()
        except DriverLost:
            self._refuse_if_closed()
            raise EngineError(
                "the driver was lost in an update of the weights, which may not have happened; "
                "call update_weights again"
            ) from None
        with self._lock:
            edition = max(each.report.edition for each in self._replicas if each.report)
            self._lock.wait_for(lambda: self._closed or self._all_follow(edition))
            self._refuse_if_closed()

    def wait_until_ready(self, timeout: float) -> bool:
        """A start needs every replica. After that, the engine lasts while any of them does."""

        def is_over() -> bool:
            self._refuse_if_closed()
            failures = [replica.failure for replica in self._replicas if replica.failure]
            if failures and (self._is_starting or len(failures) == len(self._replicas)):
                raise failures[0]
            living = [replica for replica in self._replicas if not replica.failure]
            started = [bool(each.report and each.report.started) for each in living]
            self._is_starting = self._is_starting and not all(started)
            return any(started) and not self._is_starting

        with self._lock:
            return self._lock.wait_for(is_over, timeout)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._dispatcher.end_all("the engine is closed")
            self._lock.notify_all()
        self._cancelled.put(None)
        for replica in self._replicas:
            replica.close()

    def _on_change(self) -> None:
        self._dispatcher.review()
        self._lock.notify_all()

    def _watch(self) -> None:
        """Pass cancellations on. Also look for frozen drivers, which send nothing."""
        while not self._closed:
            flight = None
            with contextlib.suppress(queue.Empty):
                flight = self._cancelled.get(timeout=_TICK_S)
            with self._lock:
                if flight:
                    self._dispatcher.cancel(flight)
                if any(replica.is_silent for replica in self._replicas):
                    self._on_change()

    def _linked(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.driver]

    def _serving(self) -> list[Replica]:
        return [replica for replica in self._linked() if not replica.failure]

    def _best_driver(self) -> RemoteDriver:
        """The first healthy driver with the newest weights, or the nearest thing. It waits for one.

        All clients choose alike, so that their updates take turns in one driver.
        """

        def merit(replica: Replica) -> tuple[bool, Edition, bool]:
            assert replica.report
            return not replica.failure, replica.report.edition, replica.is_healthy

        def is_settled() -> bool:
            return bool(self._serving()) or all(replica.failure for replica in self._replicas)

        with self._lock:
            self._lock.wait_for(lambda: self._closed or is_settled())
            self._refuse_if_closed()
            best = max(self._linked(), key=merit, default=None)
            if not (best and best.driver):
                raise EngineError(str(self._replicas[0].failure))
            return best.driver

    def _all_follow(self, edition: Edition) -> bool:
        """Whether no replica could still begin a request on older weights than these."""
        reports = [replica.report for replica in self._serving() if replica.report]
        return all(
            report.edition >= edition or (report.status.updating and report.status.state != "ready")
            for report in reports
        )

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed")

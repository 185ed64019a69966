"""Putting each request on a replica, and moving it to another when that one cannot run it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.driver.interfaces import Cancel
from dist_specdec.errors import EngineError, Error, QueueFullError, RequestError
from dist_specdec.results import Delta, FinishReason
from dist_specdec.runtime.messages import Report
from dist_specdec.runtime.remote_driver import RemoteDriver
from dist_specdec.runtime.replicas.flight import Flight
from dist_specdec.runtime.replicas.replica import Replica
from dist_specdec.runtime.replicas.routing import Router

_PROBATION = 2 * MAX_CHAIN  # tokens, which take a request past all that its last round touched
_SPARE_DRIVERS = 2  # beyond one a replica, that may die while they read a request


@dataclass(eq=False)
class _Leg:
    """A request's stay with one driver."""

    replica: Replica
    driver: RemoteDriver
    cancel: Cancel = lambda: None
    has_run: bool = False  # the replica has been healthy at some time since


@dataclass
class _Route:
    """Where a request is, and what its earlier legs rule out."""

    leg: _Leg | None = None  # None while no driver can take it
    weights: tuple[str, ...] = ()  # that computed its output, once it has any
    refusals: dict[Replica, Error] = field(default_factory=dict)  # since it was last accepted
    # A request may be what crashes the ranks that are lost under it. So once it has left such
    # ranks, it stays with the next until its output is this long, for their driver to find out.
    stays_until: int = 0
    drivers_lost: int = 0  # before any had accepted it


class Dispatcher:
    """A client's open requests, and the replica that each is on.

    Its methods are called with `lock` held, and none of them waits for a driver.
    """

    def __init__(self, replicas: Sequence[Replica], lock: threading.Condition) -> None:
        self._replicas = replicas
        self._lock = lock
        self._router = Router()
        self._routes: dict[Flight, _Route] = {}  # oldest first

    @property
    def unplaced(self) -> int:
        """The number of requests that wait here for a driver."""
        return sum(route.leg is None for route in self._routes.values())

    def add(self, flight: Flight) -> None:
        route = self._routes[flight] = _Route()
        self._place(flight, route)

    def cancel(self, flight: Flight) -> None:
        """Have its driver end a request that is marked as cancelled, or else end it here."""
        if route := self._routes.get(flight):
            if route.leg:
                route.leg.cancel()
            self._review(flight, route)

    def review(self) -> None:
        """Move whatever should be moved, now that a replica has changed or time has passed."""
        for flight, route in list(self._routes.items()):
            self._review(flight, route)

    def end_all(self, reason: str) -> None:
        for flight in list(self._routes):
            self._end(flight, "error", EngineError(reason))

    def _review(self, flight: Flight, route: _Route) -> None:
        if route.leg and route.leg.driver is not route.leg.replica.driver:  # its link has ended
            self._leave(route)
            route.drivers_lost += not flight.admitted.done()
        if route.leg is None:
            self._review_unplaced(flight, route)
        elif route.leg.replica.is_healthy:
            route.leg.has_run = True
        else:
            self._review_stalled(flight, route, route.leg)

    def _review_unplaced(self, flight: Flight, route: _Route) -> None:
        if flight.cancelled:
            self._end(flight, "cancelled")
        elif route.drivers_lost >= len(self._replicas) + _SPARE_DRIVERS:
            cause = f"{route.drivers_lost} drivers in a row died while they read this request"
            self._end(flight, "error", RequestError(cause))
        else:
            self._place(flight, route)

    def _review_stalled(self, flight: Flight, route: _Route, leg: _Leg) -> None:
        """Move a request whose replica has a driver but cannot run it, if another could."""
        if flight.cancelled:
            if leg.replica.is_silent:  # any other driver will say that it has ended
                self._end(flight, "cancelled")
        elif leg.replica.failure:
            if not all(replica.failure for replica in self._replicas):  # or its driver ends it
                self._move(flight, route)
        elif any(replica.is_healthy for replica in self._candidates(route)):
            if leg.has_run and _report(leg.replica).status.state != "ready":  # ranks were lost
                if flight.emitted < route.stays_until:
                    return
                route.stays_until = flight.emitted + _PROBATION
            self._move(flight, route)

    def _move(self, flight: Flight, route: _Route) -> None:
        self._leave(route)
        self._place(flight, route)

    def _place(self, flight: Flight, route: _Route) -> None:
        """Submit a request to the best replica, or end it if none can ever take it.

        While the only ones that could have no driver, it is left to wait.
        """
        candidates = self._candidates(route)
        if not candidates:
            reasons = [route.refusals.get(each) or each.failure for each in self._replicas]
            if all(reasons) or (route.refusals and not flight.admitted.done()):
                last = next(iter(route.refusals.values()), None)
                self._end(flight, "error", last or EngineError(str(reasons[0])))
            return
        request = flight.remainder()
        healthy = [replica for replica in candidates if replica.is_healthy]
        awake = [replica for replica in candidates if not replica.is_silent]
        by_index = {replica.index: replica for replica in healthy or awake or candidates}
        [replica, *_] = by_index.values()
        if len(self._replicas) > 1:
            loads = {index: each.load for index, each in by_index.items()}
            max_batch = _report(replica).status.max_batch
            replica = by_index[self._router.choose(request, loads, max_batch)]
        assert replica.driver
        leg = route.leg = _Leg(replica, replica.driver, has_run=bool(healthy))
        replica.own_requests += 1
        answer = partial(self._on_answer, flight, leg)
        deliver = partial(self._on_delta, flight, leg)
        leg.cancel = replica.driver.submit(request, answer, deliver)

    def _candidates(self, route: _Route) -> list[Replica]:
        """The replicas whose drivers could take a request, and would run it on the right weights.

        Those are the weights that it began on or, if it has no output yet, the newest.
        """
        usable = [
            replica
            for replica in self._replicas
            if replica.driver and not replica.failure and replica not in route.refusals
        ]
        if route.weights:
            own = route.leg and route.leg.replica
            same = [
                replica
                for replica in usable
                if replica.weights in ((), route.weights)
                # An update waits for the requests that a replica has, but holds newcomers.
                and (replica is own or not _report(replica).status.updating)
            ]
            return same or usable
        ages = {each: (_report(each).edition, _report(each).status.updating) for each in usable}
        newest = max(ages.values(), default=None)
        return [replica for replica in usable if ages[replica] == newest]

    def _on_answer(self, flight: Flight, leg: _Leg, answer: list[int] | Error) -> None:
        with self._lock:
            route = self._routes.get(flight)
            if not route or route.leg is not leg:
                return
            if not isinstance(answer, Error):
                route.refusals.clear()
                route.drivers_lost = 0
                flight.admit(answer)
            elif isinstance(answer, QueueFullError | EngineError):  # another replica may take it
                route.refusals[leg.replica] = answer
                self._leave(route)
                self._review(flight, route)
            else:
                self._end(flight, "error", answer)

    def _on_delta(self, flight: Flight, leg: _Leg, delta: Delta) -> None:
        with self._lock:
            route = self._routes.get(flight)
            if not route or route.leg is not leg:
                return
            if delta.token_ids and not route.weights:
                route.weights = leg.replica.weights
            if delta.token_ids and route.weights != leg.replica.weights:
                cause = "its replica was lost, and the weights that it began on have been replaced"
                self._end(flight, "error", EngineError(f"the request cannot go on: {cause}"))
                return
            flight.take(delta)
            if delta.result:
                leg.replica.own_requests -= 1
                del self._routes[flight]
                if len(self._replicas) > 1:
                    self._router.note_answer(flight.request, delta.result, leg.replica.index)

    def _leave(self, route: _Route) -> None:
        """Cancel a request on its driver, whose further deltas are ignored."""
        if route.leg:
            route.leg.cancel()
            route.leg.replica.own_requests -= 1
            route.leg = None

    def _end(self, flight: Flight, reason: FinishReason, error: Error | None = None) -> None:
        self._leave(self._routes.pop(flight))
        flight.end(reason, error)


def _report(replica: Replica) -> Report:
    """The last report of a replica that is known to have had a driver."""
    assert replica.report
    return replica.report

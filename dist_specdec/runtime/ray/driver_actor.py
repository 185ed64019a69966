"""The actor that hosts the driver. It owns the rank actors, so they cannot outlive it."""

from contextlib import ExitStack

from dist_specdec.config.plan import Plan
from dist_specdec.driver.loop import Driver
from dist_specdec.runtime.driver_server import DriverServer
from dist_specdec.runtime.forwarding import forward_warnings
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.ray.rank_actor import listening_address
from dist_specdec.runtime.ray.ranks import RayRanks


class DriverActor:
    """Runs a `Driver` and serves it to clients. `launch` creates one for each engine.

    A client of any release finds and stops a named engine through `endpoint` and `close`, so those
    names must stay. For `scratch`, see `RayRanks`.
    """

    def __init__(self, plan: Plan, scratch: str | None) -> None:
        ranks = RayRanks(plan, scratch)
        self._server = DriverServer(Driver(plan, ranks), listening_address(embedded=bool(scratch)))
        self._stack = ExitStack()
        self._stack.enter_context(forward_warnings(self._server.notify))
        self._stack.callback(ranks.release)
        self._stack.callback(self._server.close)

    def endpoint(self) -> Endpoint:
        return self._server.endpoint

    def close(self) -> None:
        self._stack.close()

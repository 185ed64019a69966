"""The actor that hosts one rank. It imports torch only once it runs, to spare the driver."""

import gc
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from dist_specdec.config.plan import Plan
from dist_specdec.runtime.forwarding import forward_warnings
from dist_specdec.runtime.host import use_interface_of
from dist_specdec.runtime.link import LOOPBACK, Endpoint, Listener
from dist_specdec.runtime.ray.private import die_with_parent

if TYPE_CHECKING:
    from dist_specdec.parallel.rendezvous import StoreAddress
    from dist_specdec.rank.survivor import Survivor

# Keeps Ray from hiding the node's other GPUs from a rank, which maps their memory to sum over it.
SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def _own_gpu() -> int:
    """The index, among the GPUs that this actor sees, of the one that Ray gave it; 0 if none.

    Ray's id is an entry of the node's `CUDA_VISIBLE_DEVICES` if that is set, and else an index.
    """
    if not (ids := ray.get_gpu_ids()):
        return 0
    own = str(ids[0])
    if own.startswith("MIG-"):  # CUDA would show only the first of several such instances
        os.environ["CUDA_VISIBLE_DEVICES"] = own
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(own) if visible is None else visible.split(",").index(own)


def _import_rank_code() -> None:
    """Import torch and the rank's code, and keep the garbage collector off all that they define."""
    gc.disable()
    try:
        import dist_specdec.runtime.rank_service  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def listening_address(embedded: bool) -> str:
    """The address on which an actor's links listen: loopback, or else its node's."""
    return LOOPBACK if embedded else ray.util.get_node_ip_address()


@dataclass(frozen=True)
class Listening:
    """Where a rank actor waits for the driver and, if it hosts their store, for the other ranks."""

    endpoint: Endpoint
    store: "StoreAddress | None"


class RankActor:
    """One rank's process. `RayRanks` calls `listen` on all of them, and then `serve`.

    It does both again after another rank is lost, and this process then keeps its weights.
    """

    _survivor: "Survivor | None" = None
    _listener: Listener | None = None

    def listen(self, rank: int, embedded: bool, timeout: float) -> Listening:
        """Leave the groups of any earlier start, and open a port for the driver.

        On a joined cluster, rank 0 also hosts the ranks' store, a new one for each start.
        """
        if embedded:
            die_with_parent()
        if not self._survivor:
            _import_rank_code()  # now, since it is too slow for the handshake's wait
        from dist_specdec.parallel.rendezvous import host_store
        from dist_specdec.runtime import rank_service

        if self._listener:
            self._listener.close()
        if self._survivor:
            self._survivor.leave()
        else:
            self._survivor = rank_service.Survivor()
        # NCCL's watchdog would end a rank whose peer is lost. The driver has deadlines of its own.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")

        host = listening_address(embedded)
        store_address = None
        if embedded:  # whatever the environment says, nothing may listen beyond loopback
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
        use_interface_of(host)
        if embedded:
            os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
        elif rank == 0:
            self._store, store_address = host_store(host)
        self._listener = Listener(host, timeout)
        return Listening(self._listener.endpoint, store_address)

    def serve(self, plan: Plan, rank: int, threads: int, store: "StoreAddress") -> None:
        """Load the rank and run the driver's steps. This call lasts as long as the link does."""
        from dist_specdec.parallel.rendezvous import open_store
        from dist_specdec.runtime.rank_service import accept_driver, serve_rank

        assert self._listener
        link = accept_driver(self._listener)
        with forward_warnings(link.send):
            serve_rank(
                link, plan, rank, _own_gpu(), threads, lambda: open_store(store), self._survivor
            )

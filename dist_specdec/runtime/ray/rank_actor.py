"""The actor that hosts one rank. It imports torch only once it runs, to spare the driver."""

import os
from typing import TYPE_CHECKING

import ray

from dist_specdec.config.plan import Plan
from dist_specdec.runtime.forwarding import forward_warnings
from dist_specdec.runtime.host import use_interface_of
from dist_specdec.runtime.link import LOOPBACK, Endpoint, Listener
from dist_specdec.runtime.ray.private import die_with_parent

if TYPE_CHECKING:
    from dist_specdec.parallel.rendezvous import StoreAddress


def own_address(embedded: bool) -> str:
    return LOOPBACK if embedded else ray.util.get_node_ip_address()


class RankActor:
    def listen(
        self, rank: int, embedded: bool, timeout: float
    ) -> "tuple[Endpoint, StoreAddress | None]":
        """Also returns the address of the ranks' store, if this rank hosts one."""
        if embedded:
            die_with_parent()
        import dist_specdec.runtime.rank_service  # noqa: F401  (too slow for the handshake's wait)
        from dist_specdec.parallel.rendezvous import host_store

        host, address = own_address(embedded), None
        if embedded:  # whatever the environment says, nothing may listen beyond loopback
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
        use_interface_of(host)
        if embedded:
            os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
        elif rank == 0:
            self._store, address = host_store(host)
        self._listener = Listener(host, timeout)
        return self._listener.endpoint, address

    def serve(self, plan: Plan, rank: int, threads: int, store: "StoreAddress") -> None:
        from dist_specdec.parallel.rendezvous import open_store
        from dist_specdec.runtime.rank_service import accept_driver, serve_rank

        link = accept_driver(self._listener)
        with forward_warnings(link.send):
            # Ray shows an actor only its own GPU, so that is always the first.
            serve_rank(link, plan, rank, 0, threads, lambda: open_store(store))

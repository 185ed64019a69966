"""Each torchrun process is a rank. The driver lives beside rank 0."""

import itertools
import json
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist

from dist_specdec.driver.loop import Driver, DriverApi, RankLost
from dist_specdec.runtime.host import default_threads, use_interface_of
from dist_specdec.runtime.link import LOOPBACK, Endpoint, Listener
from dist_specdec.runtime.linked_ranks import LinkedRanks
from dist_specdec.runtime.rank_service import accept_driver, serve_rank
from dist_specdec.spec.plan import Plan

_ARRIVAL = timedelta(minutes=10)  # a node may have to download the checkpoints first
_EXIT_S = 5
_engines = itertools.count()


class _TorchrunRanks(LinkedRanks):
    def __init__(self, store: dist.Store, plan: Plan) -> None:
        super().__init__(plan.options.step_timeout)
        self._store, self._world = store, plan.placement.world

    def spawn(self, progress: Callable[[float], None]) -> list[Endpoint]:
        endpoints = []
        for rank in self._world:
            try:
                host, port, key = json.loads(self._store.get(f"link/{rank}"))
            except RuntimeError as error:
                raise RankLost(f"rank {rank} never started: {error}") from None
            endpoints.append(Endpoint(host, port, bytes.fromhex(key)))
        return endpoints


def open_driver(plans: Sequence[Plan], stack: ExitStack) -> DriverApi:
    """Returns on rank 0 only. Any other rank serves until rank 0 closes, then exits."""
    options = plans[0].options
    shared, rank, world = next(dist.rendezvous("env://", timeout=_ARRIVAL))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"dist_specdec/{attempt}/{next(_engines)}", shared)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    host = LOOPBACK if neighbours == world else _address_towards(os.environ["MASTER_ADDR"])
    use_interface_of(host)
    listener = Listener(host, options.step_timeout)
    store.set(
        f"link/{rank}", json.dumps([host, listener.endpoint.port, listener.endpoint.key.hex()])
    )
    threads = options.threads or default_threads(neighbours)

    def serve() -> bool:
        link, local_rank = accept_driver(listener), int(os.environ["LOCAL_RANK"])
        return serve_rank(link, plans, rank, local_rank, threads, lambda: store)

    if rank:
        raise SystemExit(0 if serve() else 1)
    own_rank = threading.Thread(target=serve, name="dist-specdec-rank", daemon=True)
    own_rank.start()
    stack.callback(own_rank.join, _EXIT_S)
    driver = Driver(plans, _TorchrunRanks(store, plans[0]))
    stack.callback(driver.close)
    return driver


def _address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # picks a route and sends nothing
        return str(probe.getsockname()[0])

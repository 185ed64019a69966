"""The torchrun runtime: each torchrun process is a rank, and the driver lives beside rank 0.

Each rank posts its endpoint in torchrun's store, where the driver finds it.
"""

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi, RankLost
from dist_specdec.driver.loop import Driver
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.planning.planner import make_plan
from dist_specdec.runtime.host import default_threads, use_interface_of
from dist_specdec.runtime.link import LOOPBACK, Endpoint, Listener
from dist_specdec.runtime.linked_ranks import LinkedRanks
from dist_specdec.runtime.rank_service import LinkToDriver, serve_rank

_ARRIVAL_S = 600  # a node may have to download the checkpoints first
_STORE_S = 5  # to reach a store that should be up already
_POLL_S = 0.1
_EXIT_S = 5  # for rank 0's thread to leave its process groups
_engines = itertools.count()  # started by this process


class _TorchrunRanks(LinkedRanks):
    """Ranks that torchrun has started already, and that cannot be replaced."""

    def __init__(self, store: dist.Store, plan: Plan) -> None:
        super().__init__(plan.options.step_timeout)
        self._store = store
        self._world = plan.placement.world

    def spawn(self, progress: Callable[[float], None]) -> list[Endpoint]:
        return [_await_endpoint(self._store, rank, lambda: progress(0)) for rank in self._world]


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Make this process a rank of the engine, and on rank 0 start the driver too.

    It returns on rank 0 only. Any other rank serves until rank 0 closes, then exits.
    """
    if next(_engines):
        raise ConfigError("torchrun's ranks serve one engine and exit; start torchrun again")
    options = plan.options
    rank = int(os.environ["RANK"])
    world = int(os.environ["WORLD_SIZE"])
    local_world = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    try:
        store = _open_store()
        plan = _with_first_ranks_commits(plan, store, rank)
        host = LOOPBACK if local_world == world else _reachable_address(store, rank, world - 1)
        listener = Listener(host, options.step_timeout)
        _post_endpoint(store, rank, listener.endpoint)
    except dist.DistError:
        raise _store_gone() from None
    use_interface_of(host)
    threads = options.threads or default_threads(local_world)

    def serve() -> None:
        link = _accept_driver(listener, store)
        local_rank = int(os.environ["LOCAL_RANK"])
        if not serve_rank(link, plan, rank, local_rank, threads, lambda: store):
            raise EngineError("the engine failed or rank 0 was lost; see rank 0's output")

    def serve_quietly() -> None:
        with suppress(EngineError, OSError):  # the driver reports it
            serve()

    if rank:
        serve()
        raise SystemExit(0)
    rank_thread = threading.Thread(target=serve_quietly, name="dist-specdec-rank", daemon=True)
    rank_thread.start()
    stack.callback(rank_thread.join, _EXIT_S)
    stack.callback(listener.close)
    driver = Driver(plan, _TorchrunRanks(store, plan))
    stack.callback(driver.close)
    return driver


def _open_store() -> dist.Store:
    """torchrun's key-value store, under a prefix that keeps out an earlier attempt's keys."""
    # An agent's store is up before any rank starts, so one that does not answer has ended.
    by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    patience = timedelta(seconds=_STORE_S if by_agent else _ARRIVAL_S)
    store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(timedelta(seconds=_ARRIVAL_S))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"dist_specdec/{attempt}", store)


def _with_first_ranks_commits(plan: Plan, store: dist.Store, rank: int) -> Plan:
    """A plan that reads the same hub commits as rank 0's.

    Every process plans for itself, so a push, or an older cache on one node, can set them apart.
    """
    if rank == 0:
        store.set("commits", json.dumps(plan.commits))
    if rank == 0 or not plan.commits:
        return plan
    if not _await_key(store, "commits"):
        raise EngineError(f"rank 0 did not start the engine within {_ARRIVAL_S} s")
    commits = json.loads(store.get("commits"))
    return plan if commits == plan.commits else make_plan(plan.options, commits=commits)


def _store_gone() -> EngineError:
    return EngineError("torchrun on the first node has ended or is out of reach; see its output")


def _post_endpoint(store: dist.Store, rank: int, endpoint: Endpoint) -> None:
    store.set(f"link/{rank}", json.dumps([endpoint.host, endpoint.port, endpoint.key.hex()]))


def _await_endpoint(
    store: dist.Store, rank: int, waiting: Callable[[], None] = lambda: None
) -> Endpoint:
    """Wait for a rank to post its endpoint, and call `waiting` meanwhile."""
    if not _await_key(store, f"link/{rank}", waiting):
        raise RankLost(f"rank {rank} did not start within {_ARRIVAL_S} s")
    host, port, key = json.loads(store.get(f"link/{rank}"))
    return Endpoint(host, port, bytes.fromhex(key))


def _await_key(store: dist.Store, key: str, waiting: Callable[[], None] = lambda: None) -> bool:
    """Whether the key is posted in time.

    It polls, because a blocking read would hold off both signals and a closing driver.
    """
    deadline = time.monotonic() + _ARRIVAL_S
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        waiting()
        time.sleep(_POLL_S)
    return True


def _accept_driver(listener: Listener, store: dist.Store) -> LinkToDriver:
    """Wait for the driver to dial, and watch the store meanwhile.

    If rank 0 fails before it dials, the only sign on another node is that the store ends.
    """
    deadline = time.monotonic() + _ARRIVAL_S
    with closing(listener):
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return listener.accept(_POLL_S)
            try:
                store.check(["link/0"])
            except dist.DistError:
                raise _store_gone() from None
    raise EngineError(f"rank 0 did not start the engine within {_ARRIVAL_S} s")


def _reachable_address(store: dist.Store, rank: int, last: int) -> str:
    """An address of this node that the other nodes can reach.

    The first node's name may mean loopback to itself, so it then goes by the `last` rank's host.
    """
    address = _address_towards(os.environ["MASTER_ADDR"])
    if address == LOOPBACK and rank != last:
        return _address_towards(_await_endpoint(store, last).host)
    return address


def _address_towards(host: str) -> str:
    """The address from which this node would send to `host`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # picks a route and sends nothing
        except OSError as error:
            raise ConfigError(f"this node has no IPv4 route to {host}: {error}") from None
        return str(probe.getsockname()[0])


if __name__ == "__main__":  # users' copies of slurm/torchrun.sbatch may name this module
    from dist_specdec.runtime.torchrun_launcher import main

    main()

"""Each torchrun process is a rank. The driver lives beside rank 0.

Run as a module, this is torchrun itself, but it leaves the program's arguments as they are
and exits with the code of the rank that failed.
"""

import itertools
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.driver.loop import Driver, DriverApi, RankLost
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.runtime.host import default_threads, use_interface_of
from dist_specdec.runtime.link import LOOPBACK, Endpoint, Link, Listener
from dist_specdec.runtime.linked_ranks import LinkedRanks
from dist_specdec.runtime.rank_service import serve_rank

_ARRIVAL_S = 600  # a node may have to download the checkpoints first
_STORE_S = 5
_POLL_S = 0.1
_EXIT_S = 5
_engines = itertools.count()


class _TorchrunRanks(LinkedRanks):
    def __init__(self, store: dist.Store, plan: Plan) -> None:
        super().__init__(plan.options.step_timeout)
        self._store, self._world = store, plan.placement.world

    def spawn(self, progress: Callable[[float], None]) -> list[Endpoint]:
        return [_endpoint(self._store, rank, lambda: progress(0)) for rank in self._world]


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Returns on rank 0 only. Any other rank serves until rank 0 closes, then exits."""
    if next(_engines):
        raise ConfigError("torchrun's ranks serve one engine and exit; start torchrun again")
    options = plan.options
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    try:
        store = _open_store()
        host = LOOPBACK if neighbours == world else _own_address(store, rank, world - 1)
        listener = Listener(host, options.step_timeout)
        port, key = listener.endpoint.port, listener.endpoint.key.hex()
        store.set(f"link/{rank}", json.dumps([host, port, key]))
    except dist.DistError:
        raise _store_gone() from None
    use_interface_of(host)
    threads = options.threads or default_threads(neighbours)

    def serve() -> None:
        link, local_rank = _accept_driver(listener, store), int(os.environ["LOCAL_RANK"])
        if not serve_rank(link, plan, rank, local_rank, threads, lambda: store):
            raise EngineError("the engine failed or rank 0 was lost; see rank 0's output")

    def serve_quietly() -> None:
        with suppress(EngineError, OSError):  # the driver reports it
            serve()

    if rank:
        serve()
        raise SystemExit(0)
    own_rank = threading.Thread(target=serve_quietly, name="dist-specdec-rank", daemon=True)
    own_rank.start()
    stack.callback(own_rank.join, _EXIT_S)
    stack.callback(listener.close)
    driver = Driver(plan, _TorchrunRanks(store, plan))
    stack.callback(driver.close)
    return driver


def _open_store() -> dist.Store:
    # An agent's store is up before any rank starts, so one that does not answer has ended.
    by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    patience = timedelta(seconds=_STORE_S if by_agent else _ARRIVAL_S)
    store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(timedelta(seconds=_ARRIVAL_S))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"dist_specdec/{attempt}", store)


def _store_gone() -> EngineError:
    return EngineError("torchrun on the first node has ended or is out of reach; see its output")


def _endpoint(store: dist.Store, rank: int, waiting: Callable[[], None] = lambda: None) -> Endpoint:
    """Polls, because a blocking read would hold off both signals and a closing driver."""
    deadline = time.monotonic() + _ARRIVAL_S
    while not store.check([f"link/{rank}"]):
        if time.monotonic() > deadline:
            raise RankLost(f"rank {rank} did not start within {_ARRIVAL_S} s")
        waiting()
        time.sleep(_POLL_S)
    host, port, key = json.loads(store.get(f"link/{rank}"))
    return Endpoint(host, port, bytes.fromhex(key))


def _accept_driver(listener: Listener, store: dist.Store) -> Link:
    """If rank 0 fails before it dials, the only sign on another node is that the store ends."""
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


def _own_address(store: dist.Store, rank: int, last: int) -> str:
    """One that the other nodes can reach, though the first node's name may mean loopback to it."""
    address = _address_towards(os.environ["MASTER_ADDR"])
    if address == LOOPBACK and rank != last:
        return _address_towards(_endpoint(store, last).host)
    return address


def _address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # picks a route and sends nothing
        except OSError as error:
            raise ConfigError(f"this node has no IPv4 route to {host}: {error}") from None
        return str(probe.getsockname()[0])


def main() -> None:
    """torchrun turns every failure into exit code 1 and a traceback of its own."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, less its warning
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
    arguments = run.parse_args(sys.argv[1:])
    # torchrun expands `$$` and `${local_rank}`, in prompts too.
    arguments.training_script_args = [a.replace("$", "$$") for a in arguments.training_script_args]
    try:
        run.run(arguments)
    except ChildFailedError as error:
        # A rank that torchrun stopped ends by SIGTERM, and is never the cause.
        stopped = (-signal.SIGTERM, 128 + signal.SIGTERM)
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = min(codes, key=lambda rank: (codes[rank] in stopped, codes[rank] > 0, rank))
        if codes[rank] < 0:
            print(f"error: rank {rank} was killed by signal {-codes[rank]}", file=sys.stderr)
        sys.exit(codes[rank] if codes[rank] > 0 else 1)
    except SignalException as error:
        # srun stops the other nodes when one fails, then reports the highest code of them all.
        sys.exit(1 if error.sigval == signal.SIGTERM else 128 + error.sigval)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


if __name__ == "__main__":
    main()

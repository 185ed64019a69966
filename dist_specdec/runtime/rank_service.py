"""A rank's end of its link to the driver."""

import contextlib
import logging
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.errors import Error
from dist_specdec.parallel.group import leave_groups
from dist_specdec.protocol import Failure, Loading, UseVariant
from dist_specdec.rank.graphs import release_graphs
from dist_specdec.rank.loading import Rank, choose_device
from dist_specdec.runtime.link import Link, Listener
from dist_specdec.runtime.linked_ranks import PING

log = logging.getLogger(__name__)

_DRIVER_WAIT_S = 600
_HEARTBEAT_S = 0.2

loaded = threading.Event()  # from then on, this process's rank ends when its driver does


def accept_driver(listener: Listener) -> Link:
    with contextlib.closing(listener):
        return listener.accept(_DRIVER_WAIT_S)


def serve_rank(
    link: Link,
    plan: Plan,
    index: int,
    local_index: int,
    threads: int,
    open_store: Callable[[], dist.Store],
) -> bool:
    """Load, then run steps until the driver leaves. True if it said goodbye."""
    heart = _Heart(link)
    try:
        with heart:
            torch.set_num_threads(threads)
            device = choose_device(plan.options.device, local_index)
            rank = Rank(plan, index, device, open_store(), heart.advance)
        loaded.set()
        link.send(rank.info)
        while (step := link.receive()) is not None:
            if isinstance(step, UseVariant):
                rank.use_variant(step.index)
                continue
            if step == PING:
                with contextlib.suppress(ConnectionError):
                    link.send(Loading(1.0))
                continue
            with heart:
                result = rank.step(step)
            if index:  # the driver takes rank 0's word; the others only report that they are done
                result.outcomes = []
            with contextlib.suppress(ConnectionError):  # its goodbye may be waiting to be read
                link.send(result)
    except ConnectionError:
        return False
    except Exception as error:
        log.debug("Rank %d failed", index, exc_info=True)
        with contextlib.suppress(ConnectionError):
            link.send(error if isinstance(error, Error) else Failure(repr(error)))
            link.receive(_DRIVER_WAIT_S)  # stay, so that the driver can tell this from a death
        return False
    finally:
        heart.stop()
    release_graphs()
    leave_groups()
    return True


class _Heart:
    """Beats inside its `with`, so that a rank which waits for a frozen peer is not blamed."""

    def __init__(self, link: Link) -> None:
        self._link, self._share, self._busy = link, 0.0, False
        self._lock, self._stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def __enter__(self) -> None:
        self._busy = True

    def __exit__(self, *_: object) -> None:
        with self._lock:  # no beat may follow the answer
            self._busy = False

    def advance(self, share: float) -> None:
        self._share = share

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._stopped.wait(_HEARTBEAT_S):
                with self._lock:
                    if self._busy:
                        self._link.send(Loading(self._share))

"""A rank's end of its link to the driver."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from dist_specdec.errors import Error
from dist_specdec.parallel.group import leave_groups
from dist_specdec.protocol import Failure, Loading
from dist_specdec.rank.loading import Rank, choose_device
from dist_specdec.runtime.link import Link, Listener
from dist_specdec.spec.plan import Plan

log = logging.getLogger(__name__)

_DRIVER_WAIT_S = 600
_HEARTBEAT_S = 0.2


def accept_driver(listener: Listener) -> Link:
    with contextlib.closing(listener):
        return listener.accept(_DRIVER_WAIT_S)


def serve_rank(
    link: Link,
    plans: Sequence[Plan],
    index: int,
    local_index: int,
    threads: int,
    open_store: Callable[[], dist.Store],
) -> bool:
    """Load, then run steps until the driver leaves. True if it said goodbye."""
    try:
        torch.set_num_threads(threads)
        rank = _load(link, plans, index, local_index, open_store)
        link.send(rank.info)
        while (step := link.receive()) is not None:
            result = rank.step(step)
            if index:  # the driver takes rank 0's word; the others only report that they are done
                result.outcomes = []
            link.send(result)
    except ConnectionError:
        return False
    except Exception as error:
        log.debug("Rank %d failed", index, exc_info=True)
        with contextlib.suppress(ConnectionError):
            link.send(error if isinstance(error, Error) else Failure(repr(error)))
            link.receive(_DRIVER_WAIT_S)  # stay, so that the driver can tell this from a death
        return False
    leave_groups()
    return True


def _load(
    link: Link,
    plans: Sequence[Plan],
    index: int,
    local_index: int,
    open_store: Callable[[], dist.Store],
) -> Rank:
    progress, done = Loading(0.0), threading.Event()

    def beat() -> None:
        with contextlib.suppress(ConnectionError):
            while not done.wait(_HEARTBEAT_S):
                link.send(progress)

    def advance(share: float) -> None:
        progress.share = share

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        device = choose_device(plans[0].options.device, local_index)
        return Rank(plans, index, device, open_store(), advance)
    finally:
        done.set()
        heart.join()

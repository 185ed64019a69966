"""A rank's end of its link to the driver. `linked_ranks` is the other end."""

import contextlib
import logging
import select
import threading
from collections.abc import Callable
from typing import assert_never

import torch
import torch.distributed as dist

from dist_specdec.config.plan import Plan
from dist_specdec.errors import Error
from dist_specdec.parallel.abort import Abort
from dist_specdec.parallel.group import leave_groups
from dist_specdec.protocol import Step
from dist_specdec.rank.graphs import release_graphs
from dist_specdec.rank.loading import Rank, choose_device
from dist_specdec.rank.survivor import Survivor
from dist_specdec.runtime.link import Link, Listener
from dist_specdec.runtime.messages import (
    Crashed,
    FromRank,
    Goodbye,
    Heartbeat,
    Load,
    Ping,
    Ready,
    Refused,
    Staged,
    StageWeights,
    SwitchWeights,
    ToRank,
    UseVariant,
)

log = logging.getLogger(__name__)

LinkToDriver = Link[FromRank, ToRank]

_DRIVER_WAIT_S = 600
_HEARTBEAT_S = 0.2
_HANG_UP = getattr(select, "POLLRDHUP", 0)  # where there is none, a heartbeat that fails tells

# Set once this process's rank has loaded. From then on, the rank ends when its driver does.
loaded = threading.Event()


def accept_driver(listener: Listener) -> LinkToDriver:
    """Wait for the driver to dial, and stop listening: a listener serves one start."""
    with contextlib.closing(listener):
        return listener.accept(_DRIVER_WAIT_S)


def serve_rank(
    link: LinkToDriver,
    plan: Plan,
    index: int,
    local_index: int,
    threads: int,
    open_store: Callable[[], dist.Store],
    survivor: Survivor | None = None,
) -> bool:
    """Load rank `index`, then run steps until the driver leaves. True if it said goodbye.

    `local_index` chooses among this host's GPUs. `open_store` gives the store where ranks meet.
    A `survivor` keeps the weights for a later call, and stops work as soon as the link ends.
    """
    resident, abort = (survivor.resident, survivor.abort) if survivor else (None, None)
    heart = _Heart(link, abort)
    try:
        link.receive()  # `Load`
        with heart:
            torch.set_num_threads(threads)
            device = choose_device(plan.options.device, local_index)
            rank = Rank(
                plan, index, device, open_store(), heart.set_progress, None, resident, abort
            )
        loaded.set()
        link.send(Ready(rank.info))
        _serve_until_goodbye(link, rank, heart, sends_outcomes=index == 0)
    except ConnectionError:
        return False
    except Exception as error:
        log.debug("Rank %d failed", index, exc_info=True)
        with contextlib.suppress(ConnectionError):
            link.send(Refused(error) if isinstance(error, Error) else Crashed(repr(error)))
            link.receive(_DRIVER_WAIT_S)  # stay, so that the driver can tell this from a death
        return False
    finally:
        heart.stop()
    if not survivor:  # which has its own way to leave
        release_graphs()
        leave_groups()
    return True


class _Heart:
    """A thread that sends heartbeats while the rank is inside `with heart`.

    A rank that waits for a frozen peer thus shows life, and is not blamed. The thread also sets
    `abort` when the link ends, since the rank itself may be waiting for a peer that is lost.
    """

    def __init__(self, link: LinkToDriver, abort: Abort | None) -> None:
        self._link = link
        self._abort = abort
        self._progress = 0.0
        self._busy = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def __enter__(self) -> None:
        self._busy = True

    def __exit__(self, *_: object) -> None:
        with self._lock:  # no beat may follow the answer
            self._busy = False

    def set_progress(self, share: float) -> None:
        """Note how far a load is, or end the load if the driver has given it up."""
        if self._abort:
            self._abort.check()
        self._progress = share

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        hang_up = select.poll()
        hang_up.register(self._link, _HANG_UP)
        with contextlib.suppress(ConnectionError):
            while not hang_up.poll(1000 * _HEARTBEAT_S):
                if self._stopped.is_set():
                    return
                with self._lock:
                    if self._busy:
                        self._link.send(Heartbeat(self._progress))
        if self._abort:
            self._link.close()  # it may only have stalled, and an aborted step's answer is wrong
            self._abort.set()


def _serve_until_goodbye(
    link: LinkToDriver, rank: Rank, heart: _Heart, sends_outcomes: bool
) -> None:
    """Handle the driver's messages.

    The driver takes rank 0's word for a step's outcomes; the others only report that they are done.
    """
    while True:
        match message := link.receive():
            case Step():
                with heart:
                    result = rank.step(message)
                if not sends_outcomes:
                    result.outcomes = []
                _answer(link, result)
            case UseVariant(index):
                rank.use_variant(index)
            case StageWeights(served, updated):
                heart.set_progress(0.0)
                with heart:
                    refusal = rank.stage_weights(served, updated)
                _answer(link, Staged(refusal))
            case SwitchWeights(to_staged):
                with heart:
                    rank.switch_weights(to_staged)
                _answer(link, Ready(rank.info))
            case Ping():
                _answer(link, Heartbeat(loaded=1.0))
            case Goodbye():
                return
            case Load():
                raise RuntimeError("this rank has loaded already")
            case _:
                assert_never(message)


def _answer(link: LinkToDriver, message: FromRank) -> None:
    """Send to a driver that may have left, in which case its goodbye may be waiting to be read."""
    with contextlib.suppress(ConnectionError):
        link.send(message)

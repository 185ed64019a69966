"""All-gather through shared memory, for CPU ranks on one host.

Each rank has a turn counter and a slot in each of two banks. It fills its slot in the turn's bank,
raises its counter, waits for the others' and reads. Two banks suffice, because nobody starts turn
t + 2 before everyone has finished reading turn t. `kernels/native/collective.c` takes turns on the
same counters.
"""

import mmap
import os
import platform
import socket
import sys
import time
from pathlib import Path

import numpy as np

from dist_specdec.parallel.abort import Abort

SLOT_BYTES = 1 << 20  # the most that a rank passes in one turn
SLOT_FLOATS = SLOT_BYTES // 4
LINE_WORDS = 16  # counters sit on cache lines of their own
_NAP_AFTER_S = 2e-3  # a wait spins for this long, and then leaves the core to others
_NAP_S = 1e-4

# Plain stores become visible in order on x86-64 only.
SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"


def host_identity() -> tuple[str, ...]:
    """Name this host: equally for processes that can share descriptors and a network."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))
    return socket.gethostname(), boot, *spaces


def create_segment(size: int) -> int:
    """Create the memory for `size` ranks, and return its file descriptor.

    The segment has no name, so it cannot outlive its ranks.
    """
    descriptor = os.memfd_create("dist-specdec-collectives")
    os.ftruncate(descriptor, size * (8 * LINE_WORDS + 2 * SLOT_BYTES))
    return descriptor


class SharedMemory:
    """One rank's mapping of a segment. `Group` and the native all-reduce use it.

    `counters` is `[size]`, and `banks` is `[2, size, SLOT_BYTES]`. A wait ends in an error after
    `timeout` seconds, or as soon as `abort` is set.
    """

    def __init__(
        self, path: str, rank: int, size: int, timeout: float, abort: Abort | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.abort = abort or Abort()
        with open(path, "r+b") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        header = size * 8 * LINE_WORDS
        self.counters = memory[:header].view(np.int64)[::LINE_WORDS]
        self.banks = memory[header:].reshape(2, size, SLOT_BYTES)

    def all_gather(self, data: np.ndarray) -> np.ndarray:
        """Stack every rank's bytes in rank order: `[n]` to `[size, n]`."""
        gathered = np.empty((self.size, len(data)), np.uint8)
        for start in range(0, len(data), SLOT_BYTES):
            part = data[start : start + SLOT_BYTES]
            turn = int(self.counters[self.rank]) + 1
            bank = self.banks[turn % 2, :, : len(part)]
            bank[self.rank] = part
            self.counters[self.rank] = turn
            self._wait_for(turn)
            gathered[:, start : start + SLOT_BYTES] = bank
        return gathered

    def _wait_for(self, turn: int) -> None:
        began = time.monotonic()
        while min(self.counters.tolist()) < turn:
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise TimeoutError(f"a peer did not reach a collective within {self.timeout:g} s")
            if waited > _NAP_AFTER_S:
                self.abort.check()
                time.sleep(_NAP_S)
            else:
                os.sched_yield()

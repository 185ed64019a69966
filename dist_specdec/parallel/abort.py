"""Making a rank leave its collectives, when a peer will never arrive."""

import threading
from collections.abc import Callable

import numpy as np


class Aborted(Exception):
    """A rank was told to leave its groups while it worked or waited."""


class Abort:
    """A switch that ends every wait in one rank's groups, for good. Any thread may `set` it.

    Waits on the CPU watch it. Waits on a GPU cannot, so each group says `on_set` how to end them.
    """

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)  # nonzero once set; an array, so that C can read it
        self.drained = threading.Event()  # the rank's device has finished all its work
        self._releases: list[Callable[[], None]] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def on_set(self, release: Callable[[], None]) -> None:
        """Have `set` call this, on a thread of its own, since one release may wait for another.

        If the switch is set already, the release starts now.
        """
        with self._lock:
            self._releases.append(release)
        if self.word[0]:
            self.set()

    def set(self) -> None:
        with self._lock:
            self.word[0] = 1
            while self._releases:
                self._threads.append(threading.Thread(target=self._releases.pop(), daemon=True))
                self._threads[-1].start()

    def check(self) -> None:
        """Raise `Aborted` if the switch is set."""
        if self.word[0]:
            raise Aborted("the driver has dissolved this rank's groups")

    def finish(self) -> None:
        """Wait for the releases to end. Call this after `set`, once the device is idle."""
        self.drained.set()
        for thread in self._threads:
            thread.join()

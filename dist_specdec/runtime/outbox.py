"""The sending half of a link between a client and the driver, and that link's deadlines."""

import contextlib
import queue
import threading
from typing import Any, Generic

from dist_specdec.runtime.link import Link, Sent

SILENCE_S = 60  # after which either end gives the other up


class _End:
    """Marks the end of an outbox's queue. It is never sent."""


class Outbox(Generic[Sent]):
    """A queue whose messages a thread sends, so that a slow peer stalls nobody else."""

    def __init__(self, link: Link[Sent, Any]) -> None:
        self._link = link
        self._queue: queue.SimpleQueue[Sent | _End] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def put(self, message: Sent) -> None:
        """Queue a message. This never blocks or raises, and is safe in a finaliser."""
        self._queue.put(message)

    def close(self) -> None:
        """Have the link closed once all that is queued has been sent."""
        self._queue.put(_End())

    def join(self, timeout: float) -> None:
        """Wait until the link is closed."""
        self._sender.join(timeout)

    def _send_all(self) -> None:
        with contextlib.closing(self._link), contextlib.suppress(ConnectionError):
            while not isinstance(message := self._queue.get(), _End):
                self._link.send(message)

"""Passing warnings on from a process whose log the user does not see."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from dist_specdec.runtime.messages import Notice


@contextlib.contextmanager
def forward_warnings(send: Callable[[Notice], None]) -> Iterator[None]:
    """A context in which each warning that this package logs is also sent, as a `Notice`."""

    class Forwarder(logging.Handler):
        """Sends each record, unless the link has ended."""

        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(ConnectionError):
                send(Notice(self.format(record)))

    logger = logging.getLogger("dist_specdec")
    handler = Forwarder(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

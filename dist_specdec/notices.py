"""Telling the user what a long wait is for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

SLOW_S = 5.0  # a progress bar that stands still for longer looks like a hang


@contextmanager
def announced_if_slow(message: str) -> Iterator[None]:
    """Log `message` if the block is still running after `SLOW_S` seconds."""
    timer = threading.Timer(SLOW_S, log.warning, ["%s", message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

"""Telling the user what a long wait is for, and sparing them what they have been told."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

SLOW_S = 5.0  # a progress bar that stands still for longer looks like a hang
_LOG_LEVEL = threading.RLock()  # else one thread could restore the level that another had set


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


@functools.cache
def warn_once(message: str) -> None:
    """Warn of something in a file that is read many times."""
    log.warning("%s", message)


@contextmanager
def unlogged() -> Iterator[None]:
    """Silence the package's log, for work whose messages would be said twice."""
    package = logging.getLogger(__package__)
    with _LOG_LEVEL:
        level = package.level
        package.setLevel(logging.ERROR)
        try:
            yield
        finally:
            package.setLevel(level)

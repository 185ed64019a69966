"""Keeping the server's connections within the process's limit on open files."""

import contextlib
import errno
import logging
import resource
import socket
import time
from typing import Any

from dist_specdec.server.errors import ApiError
from dist_specdec.server.handler import encode_json

log = logging.getLogger(__name__)

_ENOUGH_FILES = 1 << 20  # some containers allow a billion, and some programs loop over them all
_RESERVED_FILES = 256  # for links to drivers, for Ray and for imports; at most a quarter of all
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_REST_S = 0.005  # when not even a refusal can be sent, so that the event loop does not spin
_LARGEST_READ = 1 << 16  # bytes of a refused request


class GuardedListener(socket.socket):
    """A listening socket that turns connections away before they use up the process's files.

    Making one raises the soft limit to the hard one. A new file gets the lowest free number, so
    refusing connections that get one of the highest keeps those for the engine.
    """

    def __init__(self, listener: socket.socket) -> None:
        """Take over `listener`, which must not be used again."""
        super().__init__(fileno=listener.detach())
        self._limit = _raise_limit()
        self._first_reserved = self._limit - min(_RESERVED_FILES, self._limit // 4)
        self._has_warned = False

    def accept(self) -> tuple[socket.socket, Any]:
        """The next connection, for asyncio, to which a refused one looks like none at all."""
        try:
            connection, address = super().accept()
        except OSError as error:
            if error.errno not in _OUT_OF_RESOURCES:
                raise
            self._warn_once()  # asyncio would log a traceback for each place in the backlog
            time.sleep(_REST_S)
            raise BlockingIOError from None
        if connection.fileno() < self._first_reserved:
            return connection, address
        self._warn_once()
        _refuse(connection)
        raise BlockingIOError

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "warning: connections have reached the limit of %d open files, and more are "
                "refused until some close; raise the hard limit (ulimit -Hn). This is said once",
                self._limit,
            )


def _raise_limit() -> int:
    """Raise the soft limit on open files as far as is allowed and of use, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _ENOUGH_FILES
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with contextlib.suppress(ValueError, OSError):  # the kernel may have a lower limit of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _refuse(connection: socket.socket) -> None:
    """Answer 503 without waiting for the request, and close."""
    error = ApiError(
        503, "the server has too many connections; retry later", "too_many_connections"
    )
    body = encode_json(error.body)
    head = (
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        connection.send(head.encode() + body)
        connection.recv(_LARGEST_READ)  # closing with bytes unread would reset the connection

"""Authenticated message links over TCP.

Steps and deltas travel on these rather than on Ray calls, which cost over a millisecond each. A
link also ends the moment its peer does. Nothing is unpickled until the peer has proved the key and
named the same release: see `handshake`.
"""

import contextlib
import os
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from dist_specdec.runtime.handshake import ReleaseMismatch, greet_as_dialler, greet_as_listener

LOOPBACK = "127.0.0.1"
_HANDSHAKE_S = 10
_KEY_BYTES = 32
# TCP probes after 6 s of quiet, then 6 times at 6 s apart, and so notices a host that vanished.
_KEEPALIVE = {"TCP_KEEPIDLE": 6, "TCP_KEEPINTVL": 6, "TCP_KEEPCNT": 6}
_TCP_MARGIN_MS = 5000  # so that the link's own deadline, which has the better message, comes first

Sent = TypeVar("Sent")
Received = TypeVar("Received")


@dataclass(frozen=True)
class Endpoint:
    """Where a `Listener` waits, and the key that it asks for.

    A named engine of any release hands this out as a pickle, so its module and fields must stay.
    """

    host: str
    port: int
    key: bytes = field(repr=False)


class Link(Generic[Sent, Received]):
    """One end of a connection that carries pickled messages. `dial` and `Listener` make them.

    Every failure is a `ConnectionError`. One thread may receive while any number send. `timeout`
    limits how long a transfer may stall once it has begun.
    """

    def __init__(
        self,
        sock: socket.socket,
        greet: Callable[[Connection, bytes], None],
        key: bytes,
        timeout: float,
    ) -> None:
        self._socket = sock
        self._sending = threading.Lock()
        _configure(sock, timeout)
        self._connection = Connection(os.dup(sock.fileno()))
        self._limit_transfers(_HANDSHAKE_S)
        try:
            greet(self._connection, key)
        except ReleaseMismatch:
            self.close()
            raise
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError(f"the handshake failed: {error!r}") from None
        self._limit_transfers(timeout)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Sent) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                self._connection.send_bytes(data)
        except OSError as error:
            raise ConnectionError(f"cannot send: {error}") from None

    def receive(self, timeout: float | None = None) -> Received:
        """The next message. Without a `timeout`, it waits for as long as the link lasts."""
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            raise ConnectionError("the connection ended") from None
        raise ConnectionError(f"nothing arrived for {timeout:g} s")

    def close(self) -> None:
        """End the link, and wake a thread that receives. Descriptors are freed with the object."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _limit_transfers(self, seconds: float) -> None:
        timeval = struct.pack("ll", int(seconds) + 1, 0)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)


class Listener:
    """A free port with a fresh key. A rank waits at one for its driver, a driver for clients."""

    def __init__(self, host: str, timeout: float) -> None:
        self._socket = socket.create_server((host, 0))
        self._link_timeout = timeout
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(_KEY_BYTES))

    def accept(self, timeout: float | None = None) -> Link[Any, Any]:
        """The next peer that passes the handshake. Raises `OSError` on a timeout or once closed."""
        self._socket.settimeout(timeout)
        while True:
            sock, _ = self._socket.accept()
            with contextlib.suppress(ConnectionError):
                return Link(sock, greet_as_listener, self.endpoint.key, self._link_timeout)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def dial(endpoint: Endpoint, timeout: float) -> Link[Any, Any]:
    """Connect to a `Listener`. Raises `ConnectionError`, which may be a `ReleaseMismatch`."""
    try:
        sock = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_S)
    except OSError as error:
        raise ConnectionError(f"cannot reach {endpoint.host}:{endpoint.port}: {error}") from None
    return Link(sock, greet_as_dialler, endpoint.key, timeout)


def _configure(sock: socket.socket, timeout: float) -> None:
    """Have TCP send small messages at once, and give up on a peer that is out of reach."""
    sock.setblocking(True)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # keep-alive rests while data awaits its receipt
        milliseconds = int(1000 * timeout) + _TCP_MARGIN_MS
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

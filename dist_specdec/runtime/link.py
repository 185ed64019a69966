"""Authenticated message links over TCP.

Steps and deltas travel on these rather than on Ray calls, which cost over a millisecond each. A
link also ends the moment its peer does. Nothing is unpickled until the peer has proved the key.
"""

import contextlib
import logging
import os
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from dist_specdec.protocol import Notice

LOOPBACK = "127.0.0.1"
_HANDSHAKE_S = 10


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    key: bytes = field(repr=False)


class Link:
    """Every failure is a `ConnectionError`. One thread may receive while any number send."""

    def __init__(self, sock: socket.socket, key: bytes, dialled: bool, timeout: float) -> None:
        self._socket, self._sending = sock, threading.Lock()
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a host that vanished
        for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 6)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # keep-alive rests while data awaits its receipt
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * timeout) + 5000)
        self._connection = Connection(os.dup(sock.fileno()))
        self._limit_transfers(_HANDSHAKE_S)
        challenges = [answer_challenge, deliver_challenge]
        try:
            for challenge in challenges if dialled else reversed(challenges):
                challenge(self._connection, key)
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError(f"the handshake failed: {error!r}") from None
        self._limit_transfers(timeout)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                self._connection.send_bytes(data)
        except OSError as error:
            raise ConnectionError(f"cannot send: {error}") from None

    def receive(self, timeout: float | None = None) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            raise ConnectionError("the connection ended") from None
        raise ConnectionError(f"nothing arrived for {timeout:g} s")

    def close(self) -> None:
        """Also wakes a thread that is receiving. Descriptors are freed with the object."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _limit_transfers(self, seconds: float) -> None:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(seconds) + 1, 0)
            )


class Listener:
    def __init__(self, host: str, timeout: float) -> None:
        self._socket, self._timeout = socket.create_server((host, 0)), timeout
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secrets.token_bytes(32))

    def accept(self, timeout: float | None = None) -> Link:
        """The next peer that knows the key. Raises `OSError` on a timeout or once closed."""
        self._socket.settimeout(timeout)
        while True:
            sock, _ = self._socket.accept()
            with contextlib.suppress(ConnectionError):
                return Link(sock, self.endpoint.key, False, self._timeout)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def dial(endpoint: Endpoint, timeout: float) -> Link:
    try:
        sock = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_S)
    except OSError as error:
        raise ConnectionError(f"cannot reach {endpoint.host}:{endpoint.port}: {error}") from None
    return Link(sock, endpoint.key, True, timeout)


@contextlib.contextmanager
def forward_warnings(send: Callable[[Notice], None]) -> Iterator[None]:
    """Pass on this package's warnings from a process whose log the user does not see."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(ConnectionError):
                send(Notice(self.format(record)))

    logger, handler = logging.getLogger("dist_specdec"), Forwarder(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

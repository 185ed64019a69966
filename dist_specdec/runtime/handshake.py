"""What the two ends of a new link settle before anything is unpickled: the key, then the release.

Other releases must understand this exchange in order to refuse it, so it may never change.
"""

import json
from dataclasses import dataclass
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from dist_specdec.runtime.messages import LINK_FORMAT
from dist_specdec.version import __version__


@dataclass(frozen=True)
class Release:
    """The code that one end of a link runs. Two ends talk only if theirs are equal."""

    version: str
    link_format: int

    def __str__(self) -> str:
        return f"{self.version} (link format {self.link_format})"


THIS_RELEASE = Release(__version__, LINK_FORMAT)
_UNANNOUNCED = Release("0.2.0 or earlier", 0)  # these go from the key straight to pickles


class ReleaseMismatch(ConnectionError):
    """The peer knows the key, but runs another release. Whoever dialled tells the user."""

    def __init__(self, peer: Release) -> None:
        super().__init__(f"it runs dist-specdec {peer}, not {THIS_RELEASE}")


def greet_as_listener(connection: Connection, key: bytes) -> None:
    """The accepting end's half of the handshake. It is the first to announce its release."""
    deliver_challenge(connection, key)
    answer_challenge(connection, key)
    _announce(connection)
    _require_same(_read_release(connection))


def greet_as_dialler(connection: Connection, key: bytes) -> None:
    """The dialling end's half of the handshake.

    It listens before it announces. A release that announces nothing thus gives itself away by its
    first heartbeat, and is sent nothing that it would try to unpickle.
    """
    answer_challenge(connection, key)
    deliver_challenge(connection, key)
    peer = _read_release(connection)
    if peer is not _UNANNOUNCED:
        _announce(connection)
    _require_same(peer)


def _announce(connection: Connection) -> None:
    announcement = {"version": THIS_RELEASE.version, "link_format": THIS_RELEASE.link_format}
    connection.send_bytes(json.dumps(announcement).encode())


def _read_release(connection: Connection) -> Release:
    frame = connection.recv_bytes()
    try:
        announcement = json.loads(frame.decode())
        return Release(announcement["version"], announcement["link_format"])
    except (ValueError, KeyError, TypeError):
        return _UNANNOUNCED


def _require_same(peer: Release) -> None:
    if peer != THIS_RELEASE:
        raise ReleaseMismatch(peer)

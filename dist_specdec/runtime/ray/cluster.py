"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray

from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.folders import is_writable
from dist_specdec.runtime.ray import private
from dist_specdec.runtime.ray.preflight import cannot_join, check_cluster, cluster_address

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_SOCKET_PATH_BYTES = 107  # the most that Linux allows
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_OBJECT_STORE_BYTES = 80 << 20  # near the least that Ray accepts; steps and deltas go by links


class _Connection:
    """This process's connection to Ray. Ray allows only one, so the process's engines share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None  # None for an embedded cluster
        self._ours = False  # this class called `ray.init`, so it also shuts Ray down

    @contextmanager
    def use(self, address: str | None) -> Iterator[bool]:
        """A context in which this process is connected. Yields whether the cluster is embedded.

        The last user to leave disconnects, but a connection that the caller made stays open.
        """
        with self._lock:
            if not ray.is_initialized():
                private.check()
                self._address = cluster_address(address)
                self._ours = True
                with private.quiet_client():
                    if self._address:
                        _join(self._address)
                    else:
                        _on_lasting_thread(_embed)
            elif self._ours and address and cluster_address(address) != self._address:
                raise ConfigError(f"this process already uses another Ray cluster than {address}")
            self._users += 1
        try:
            yield self._ours and self._address is None
        finally:
            with self._lock:
                self._users -= 1
                if self._ours and not self._users:
                    self._ours = False
                    ray.shutdown()


connection = _Connection()


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder inside that of this run of Ray, where a killed engine leaves no litter."""
    return tempfile.TemporaryDirectory(dir=private.session_folder())


def _on_lasting_thread(action: Callable[[], object]) -> None:
    """Run `action` on a thread that lasts as long as this process, and wait for it.

    Linux kills Ray's processes when the thread that started them ends.
    """
    if threading.current_thread() is threading.main_thread():
        action()
        return
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(action())
        except BaseException as error:
            done.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=run, name="dist-specdec-ray", daemon=True).start()
    done.result()


def _embed() -> None:
    """Start a private cluster on this host, which ends with this process."""
    _provide_token()
    folder = _temporary_folder()
    with private.loopback_cluster(), mock.patch.dict(os.environ, RAY_TMPDIR=folder):
        try:
            # Ray starts an idle worker for each CPU it is told of, and these ranks reserve none.
            ray.init(
                "local",
                num_cpus=1,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                **_QUIET,
            )
        except Exception as error:  # Ray raises plain ones too
            raise EngineError(
                f"Ray did not start; see its logs in {folder}/ray: {error}"
            ) from error


def _provide_token() -> None:
    """Make up a token where Ray could neither read its own from `~/.ray` nor store one there.

    It stays in the environment, since Ray keeps a process's first token for all later clusters.
    """
    stored = os.path.expanduser("~/.ray/auth_token")
    named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    readable = os.access(stored, os.R_OK) and os.path.getsize(stored) > 0
    if not (named or readable or is_writable(os.path.dirname(stored))):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()


def _temporary_folder() -> str:
    """The first choice for RAY_TMPDIR that is writable, and short enough to hold Ray's sockets."""
    choices = [os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), *_SHORT_FOLDERS]
    for folder in map(os.path.abspath, filter(None, choices)):
        socket = os.fsencode(os.path.join(folder, private.LONGEST_SOCKET))
        if len(socket) <= _SOCKET_PATH_BYTES and is_writable(os.path.join(folder, "ray")):
            return folder
    longest = _SOCKET_PATH_BYTES - len(private.LONGEST_SOCKET) - 1
    raise ConfigError(
        f"Ray needs a writable folder with a path of at most {longest} bytes; set RAY_TMPDIR to one"
    )


def _join(address: str) -> None:
    check_cluster(address)
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise cannot_join(address, error) from None

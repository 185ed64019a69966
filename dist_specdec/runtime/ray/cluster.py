"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray

from dist_specdec.errors import ConfigError

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Ray's switch for single-host use, which binds every service to loopback; and no usage report.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_IMPATIENT = {
    # A frozen rank's replacement waits until Ray resorts to SIGKILL, and ranks save nothing.
    "RAY_kill_worker_timeout_milliseconds": "1000",
    # Told of one CPU, Ray would start the ranks one after another.
    "RAY_worker_maximum_startup_concurrency": str(os.cpu_count() or 1),
}
# Ranks wait for one another, so whatever takes a core from one of them stalls them all.
_IDLE = {
    "RAY_worker_niceness": "0",  # by default, any other process comes before a rank
    "RAY_enable_metrics_collection": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


class _Connection:
    """Ray allows a process one connection, so the engines in a process share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None
        self._ours = False

    @contextmanager
    def use(self, address: str | None) -> Iterator[bool]:
        """Yields whether the cluster is embedded. A connection that the caller made stays open."""
        with self._lock:
            if not ray.is_initialized():
                self._address, self._ours = address or os.environ.get("RAY_ADDRESS"), True
                # Ray would print each worker's death among the results on stdout.
                with mock.patch("ray._private.worker.listen_error_messages"):
                    _join(self._address) if self._address else _on_lasting_thread(_embed)
            elif self._ours and address not in (None, self._address):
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
    """Inside the folder of this run of Ray, where even a killed engine leaves no litter."""
    node: Any = ray._private.worker._global_node
    return tempfile.TemporaryDirectory(dir=node.get_session_dir_path())


def die_with_parent() -> None:
    """Ray's workers watch for their parent's end themselves, which a frozen one cannot."""
    if ray._private.utils.detect_fate_sharing_support_linux():
        ray._private.utils.set_kill_on_parent_death_linux()


def _on_lasting_thread(action: Callable[[], object]) -> None:
    """Linux kills Ray's processes when the thread that started them ends."""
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
    with (
        mock.patch.dict(os.environ, _PRIVATE | _IMPATIENT | _IDLE),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # The API server asks cloud metadata hosts where it runs, and has no switch to stop that.
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_log_monitor"),  # it would poll for no reader
    ):
        # Ray starts an idle worker for each CPU it is told of, and these ranks reserve none.
        ray.init(
            "local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, **_QUIET
        )


def _join(address: str) -> None:
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None

"""Everything of Ray's that this package uses and Ray does not promise to keep.

Review this file, and run `launch/test --all`, before widening Ray's range in pyproject.toml. A
renamed switch below would be ignored silently; tests/runtime/test_embedded.py sees its effect.
"""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray

from dist_specdec.errors import ConfigError

TESTED_RELEASE = "2.61"

# It asks cloud metadata hosts where it runs, and reports that, even with usage statistics off.
_API_SERVER = "ray._private.node.Node.start_api_server"
_CLIENT_SERVER = "ray._private.node.Node.start_ray_client_server"  # it needs a fixed port
_LOG_MONITOR = "ray._private.node.Node.start_log_monitor"
_AUTOSCALER = "ray._private.node.Node.start_monitor"
_ERROR_PRINTER = "ray._private.worker.listen_error_messages"
_CLASS_LOADER_LOG = "ray._private.function_manager.logger"
_NODE = "ray._private.worker._global_node"
_SESSION_FOLDER = "ray._private.node.Node.get_session_dir_path"
_SPANS_HOSTS = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
_UPLOADS_UNDER_UV = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_CAN_DIE_WITH_PARENT = "ray._private.utils.detect_fate_sharing_support_linux"
_DIE_WITH_PARENT = "ray._private.utils.set_kill_on_parent_death_linux"
_FIND_ADDRESS = "ray._private.services.get_ray_address_from_environment"
_LOCAL_NODES = "ray._private.services.find_node_ids"
_ACCELERATORS = "ray._private.accelerators.get_accelerator_manager_for_resource"
_ACTOR_TABLE = "ray._private.state.actors"
_WORKER = "ray._private.worker.global_worker"
_KV_GET = "ray.experimental.internal_kv._internal_kv_get"
_KV_PUT = "ray.experimental.internal_kv._internal_kv_put"
_KV_LIST = "ray.experimental.internal_kv._internal_kv_list"
_KV_DELETE = "ray.experimental.internal_kv._internal_kv_del"
NAMES = (
    _API_SERVER,
    _CLIENT_SERVER,
    _LOG_MONITOR,
    _AUTOSCALER,
    _ERROR_PRINTER,
    _CLASS_LOADER_LOG,
    _NODE,
    _SESSION_FOLDER,
    _SPANS_HOSTS,
    _UPLOADS_UNDER_UV,
    _CAN_DIE_WITH_PARENT,
    _DIE_WITH_PARENT,
    _FIND_ADDRESS,
    _LOCAL_NODES,
    _ACCELERATORS,
    _ACTOR_TABLE,
    _WORKER,
    _KV_GET,
    _KV_PUT,
    _KV_LIST,
    _KV_DELETE,
)
_COMMAND_LINE = "ray.scripts.scripts.cli"  # slow to import, so it is checked only where it is used
_KV_NAMESPACE = "dist_specdec"

# The longest socket that Ray makes under RAY_TMPDIR.
LONGEST_SOCKET = "ray/session_2026-01-01_00-00-00_000000_4194304/sockets/plasma_store"

_EMBEDDED_SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # single-host use: every service binds to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # A frozen rank's replacement waits until Ray resorts to SIGKILL, and ranks save nothing.
    "RAY_kill_worker_timeout_milliseconds": "1000",
    # Told of one CPU, Ray would start the ranks one after another.
    "RAY_worker_maximum_startup_concurrency": str(os.cpu_count() or 1),
    # Weights may rightly fill the host, and Ray would kill a rank once 95% of it is taken.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ranks wait for one another, so whatever takes a core from one of them stalls them all.
    "RAY_worker_niceness": "0",  # by default, any other process comes before a rank
    "RAY_enable_metrics_collection": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


def check() -> None:
    """Refuse a Ray that lacks one of the names, before anything is started."""
    for name in NAMES:
        _find(name)


@contextmanager
def quiet_client() -> Iterator[None]:
    """A context for `ray.init`, in which Ray neither uploads nor prints anything unasked.

    It would print each worker's death among the results on stdout. Under `uv run` it would upload
    the working folder and install the environment again, which a user may still ask for.
    """
    with ExitStack() as patches:
        patches.enter_context(mock.patch(_ERROR_PRINTER))
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            patches.enter_context(mock.patch(_UPLOADS_UNDER_UV, False))
        yield


@contextmanager
def quiet_lookup() -> Iterator[None]:
    """A context for `ray.get_actor`, in which Ray prints nothing if it cannot load the class.

    That happens with an actor of another release. Ray logs a traceback, but the handle works.
    """
    with mock.patch(_CLASS_LOADER_LOG):
        yield


@contextmanager
def loopback_cluster() -> Iterator[None]:
    """A context in which `ray.init` starts a cluster that keeps to loopback and stays idle."""
    with (
        mock.patch.dict(os.environ, _EMBEDDED_SWITCHES),
        mock.patch(_SPANS_HOSTS, False),
        mock.patch(_API_SERVER),
        mock.patch(_LOG_MONITOR),  # it would poll for no reader
        mock.patch(_AUTOSCALER),  # it has nothing to scale
    ):
        yield


def run_command(arguments: list[str]) -> None:
    """Run the `ray` program in this process, and exit with its code."""
    check()
    with quiet_client():
        _find(_COMMAND_LINE).main(arguments, prog_name="ray")


def run_node(arguments: list[str]) -> None:
    """Run `ray start`, without the two servers that it has no switch to leave out."""
    check()
    with mock.patch(_API_SERVER), mock.patch(_CLIENT_SERVER):
        run_command(["start", *arguments])


def session_folder() -> str:
    """The folder of the cluster that this process is connected to."""
    return str(_find(_SESSION_FOLDER)(_find(_NODE)))


def die_with_parent() -> None:
    """Have Linux kill this worker when its parent ends, which a frozen one would not notice."""
    if _find(_CAN_DIE_WITH_PARENT)():
        _find(_DIE_WITH_PARENT)()


def auto_address() -> str:
    """The address that `ray.init("auto")` would dial. Raises `ConnectionError` if there is none."""
    return str(_find(_FIND_ADDRESS)("auto", None))


def has_local_node() -> bool:
    """Whether a node of any Ray cluster runs on this host."""
    return bool(_find(_LOCAL_NODES)())


def local_gpus() -> int:
    """The GPUs that a cluster started by this process would have."""
    manager = _find(_ACCELERATORS)("GPU")
    count: int = manager.get_current_node_num_accelerators()
    visible = manager.get_current_process_visible_accelerator_ids()
    return count if visible is None else min(count, len(visible))


def has_process(actor: Any) -> bool:
    """Whether Ray has ever given this actor a process, which no public call tells."""
    return bool(_find(_ACTOR_TABLE)(actor._actor_id.hex()).get("Pid"))


def in_worker() -> bool:
    """Whether this process runs an actor or a task, and is not a job's main program."""
    return bool(_find(_WORKER).mode == ray.WORKER_MODE)


def kv_get(key: str) -> bytes | None:
    """A value from the key-value store in the cluster's head."""
    return _find(_KV_GET)(key, namespace=_KV_NAMESPACE)


def kv_put(key: str, value: bytes, overwrite: bool = True) -> None:
    _find(_KV_PUT)(key, value, overwrite, namespace=_KV_NAMESPACE)


def kv_keys(prefix: str) -> list[str]:
    return [key.decode() for key in _find(_KV_LIST)(prefix, namespace=_KV_NAMESPACE)]


def kv_delete(prefix: str) -> None:
    """Delete every key that starts with this."""
    _find(_KV_DELETE)(prefix, del_by_prefix=True, namespace=_KV_NAMESPACE)


def _find(name: str) -> Any:
    """The object with this dotted name, or an error that names the Ray to install."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise ConfigError(
            f"Ray {ray.__version__} has no {name}. dist_specdec is tested with Ray "
            f"{TESTED_RELEASE}; install 'ray[default]=={TESTED_RELEASE}.*'"
        ) from None

"""Starting, finding and stopping an engine on Ray."""

import contextlib
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.runtime.ray import private
from dist_specdec.runtime.ray.cluster import connection, scratch_folder
from dist_specdec.runtime.ray.driver_actor import DriverActor
from dist_specdec.runtime.remote_driver import RemoteDriver

_NAMESPACE = "dist_specdec"
_START_S = 120  # for the driver's actor to start and name its endpoint
_STOP_S = 4  # for it to close in good order, before it is killed


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Start loading an engine on Ray, and attach to it. Closing `stack` stops it."""
    embedded = stack.enter_context(connection.use(plan.options.address))
    actor = _create(plan, stack.enter_context(scratch_folder()) if embedded else None)
    stack.callback(_destroy, actor)
    return _attach(actor, stack)


def open_detached(plan: Plan, name: str, stack: ExitStack, undo: ExitStack) -> DriverApi:
    """Start loading a named engine, and attach to it.

    It outlives `stack` and this process. Closing `undo` stops it.
    """
    stack.enter_context(connection.use(_lasting(plan.options.address)))
    try:
        actor = _create(plan, None, name=name, namespace=_NAMESPACE, lifetime="detached")
    except ray.exceptions.ActorAlreadyExistsError:
        raise ConfigError(f"an engine named {name!r} is running; stop it or rename this") from None
    undo.callback(_destroy, actor)
    return _attach(actor, stack)


def attach(name: str, address: str | None, stack: ExitStack) -> DriverApi:
    """Attach to a named engine. Closing `stack` only detaches."""
    return _attach(_find(name, address, stack), stack)


def stop(name: str, address: str | None) -> None:
    """Stop a named engine. This opens no link, so it works on an engine of any release."""
    with ExitStack() as stack:
        _destroy(_find(name, address, stack))


def _create(plan: Plan, scratch: str | None, **naming: Any) -> Any:
    """Create the driver's actor, and return its handle. `naming` are options for Ray."""
    # On the caller's node, where the plan's paths are known to be good. Not soft: Ray would then
    # put an actor that needs no CPU on any node at random.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class = ray.remote(DriverActor).options(num_cpus=0, scheduling_strategy=here, **naming)
    return actor_class.remote(plan, scratch)


def _lasting(address: str | None) -> str:
    """The address of a named engine's cluster, which must outlive this process."""
    if address == "local":
        raise ConfigError("a named engine needs a running Ray cluster, not the address 'local'")
    return address or "auto"


def _find(name: str, address: str | None, stack: ExitStack) -> Any:
    """The handle of a named engine's driver actor. This connects to Ray until `stack` closes."""
    stack.enter_context(
        connection.use(None if ray.is_initialized() and not address else _lasting(address))
    )
    try:
        with private.quiet_lookup():
            return ray.get_actor(name, _NAMESPACE)
    except ValueError:
        actors = ray.util.list_named_actors(all_namespaces=True)
        running = ", ".join(actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE)
        raise ConfigError(f"no engine is named {name!r}; running: {running or 'none'}") from None


def _attach(actor: Any, stack: ExitStack) -> DriverApi:
    try:
        endpoint = ray.get(actor.endpoint.remote(), timeout=_START_S)
    except ray.exceptions.RayError as error:
        raise EngineError(f"the driver actor does not answer: {error}") from None
    driver = RemoteDriver(endpoint)
    stack.callback(driver.close)
    return driver


def _destroy(actor: Any) -> None:
    """Ask the driver's actor to close, then kill it, which also ends its ranks."""
    if not ray.is_initialized():  # shut down already, which ended the actors
        return
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(actor.close.remote(), timeout=_STOP_S)
    ray.kill(actor)

"""Starting, finding and stopping an engine on Ray."""

import threading
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError, EngineError
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.ray import private
from dist_specdec.runtime.ray.cluster import connection, scratch_folder
from dist_specdec.runtime.ray.driver_actor import DriverActor, Post
from dist_specdec.runtime.ray.janitor import Janitor, release
from dist_specdec.runtime.ray.ledger import erase_ledger, open_ledger
from dist_specdec.runtime.replicas.fleet import Fleet
from dist_specdec.runtime.replicas.replica import START_S

_NAMESPACE = "dist_specdec"
_STOP_S = 4  # for the drivers to close in good order, before they are killed
_POLL_S = 0.1

Actors = dict[int, Any]  # the handles of an engine's driver actors, by replica


class _DriverProcess:
    """A driver actor, as the `DriverProcess` of a client's `Replica`."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def endpoint(self, patience: float, closing: threading.Event) -> Endpoint:
        began = time.monotonic()
        call = None
        while time.monotonic() < began + patience and not closing.is_set():
            if not ray.is_initialized():  # any call to Ray would now start a cluster
                raise EngineError("Ray was shut down, and the driver with it")
            try:
                call = call or self._actor.endpoint.remote()
                return ray.get(call, timeout=_POLL_S)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.ActorUnavailableError:  # Ray is starting it again
                call = None
                patience = START_S
                closing.wait(_POLL_S)
            except ray.exceptions.RayError as error:
                raise EngineError(f"the driver was stopped, or cannot start: {error}") from None
        raise TimeoutError

    def replace(self) -> None:
        ray.kill(self._actor, no_restart=False)


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Start loading an engine on Ray, and attach to it. Closing `stack` stops it."""
    embedded = stack.enter_context(connection.use(plan.options.address))
    scratch = stack.enter_context(scratch_folder()) if embedded else None
    posts = _open_posts(plan, uuid.uuid4().hex, scratch)
    actors: Actors = {}
    stack.callback(_destroy, actors.values(), posts)
    for post in posts:
        actors[post.replica] = _lasting_actor(DriverActor).remote(post)
    if private.in_worker():
        _lasting_actor(Janitor, lifetime="detached").remote(list(actors.values()), posts)
    return _attach(actors, stack)


def open_detached(plan: Plan, name: str, stack: ExitStack, undo: ExitStack) -> DriverApi:
    """Start loading a named engine, and attach to it.

    It outlives `stack` and this process. Closing `undo` stops it.
    """
    stack.enter_context(connection.use(_lasting(plan.options.address)))
    posts = _open_posts(plan, f"{_ledgers_of(name)}/{uuid.uuid4().hex}", None)
    actors: Actors = {}
    undo.callback(_destroy, actors.values(), posts)
    for post in posts:
        actor_class = _lasting_actor(
            DriverActor, lifetime="detached", **_naming(name, post.replica)
        )
        try:
            actors[post.replica] = actor_class.remote(post)
        except ray.exceptions.ActorAlreadyExistsError:
            problem = f"an engine named {name!r} is running; stop it or rename this"
            raise ConfigError(problem) from None
    return _attach(actors, stack)


def attach(name: str, address: str | None, stack: ExitStack) -> DriverApi:
    """Attach to a named engine. Closing `stack` only detaches."""
    return _attach(_find(name, address, stack), stack, is_starting=False)


def stop(name: str, address: str | None) -> None:
    """Stop a named engine. This opens no link, so it works on an engine of any release."""
    with ExitStack() as stack:
        _destroy(_find(name, address, stack).values())  # Ray frees a detached actor's groups
        erase_ledger(_ledgers_of(name))


def _open_posts(plan: Plan, engine: str, scratch: str | None) -> list[Post]:
    open_ledger(engine, plan)
    return [Post(engine, replica, scratch) for replica in range(plan.options.replicas)]


def _lasting_actor(kind: type, **options: Any) -> Any:
    """An actor class whose actors Ray starts again whenever they die."""
    # On the caller's node, where the plan's paths are known to be good, for as long as that node
    # lives. It asks for a byte of memory, or else Ray would ignore a soft wish and pick any node.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    return ray.remote(kind).options(
        num_cpus=0, memory=1, scheduling_strategy=here, max_restarts=-1, **options
    )


def _naming(name: str, replica: int) -> dict[str, str]:
    """How Ray knows a named engine's driver. Every release looks for the first one's name."""
    if replica == 0:
        return {"name": name, "namespace": _NAMESPACE}
    return {"name": str(replica), "namespace": f"{_NAMESPACE}/{name}"}


def _ledgers_of(name: str) -> str:
    """What the ledger's keys start with, for any engine of this name."""
    return f"named/{quote(name, safe='')}"


def _lasting(address: str | None) -> str:
    """The address of a named engine's cluster, which must outlive this process."""
    if address == "local":
        raise ConfigError("a named engine needs a running Ray cluster, not the address 'local'")
    return address or "auto"


def _find(name: str, address: str | None, stack: ExitStack) -> Actors:
    """A named engine's driver actors. This connects to Ray until `stack` closes."""
    stack.enter_context(
        connection.use(None if ray.is_initialized() and not address else _lasting(address))
    )
    listed = ray.util.list_named_actors(all_namespaces=True)
    others = [int(each["name"]) for each in listed if each["namespace"] == f"{_NAMESPACE}/{name}"]
    actors = {}
    for replica in sorted([0, *others]):
        with suppress(ValueError), private.quiet_lookup():  # there is no such actor
            actors[replica] = ray.get_actor(**_naming(name, replica))
    if not actors:
        running = ", ".join(each["name"] for each in listed if each["namespace"] == _NAMESPACE)
        raise ConfigError(f"no engine is named {name!r}; running: {running or 'none'}")
    return actors


def _attach(actors: Mapping[int, Any], stack: ExitStack, is_starting: bool = True) -> DriverApi:
    processes = {replica: _DriverProcess(actor) for replica, actor in actors.items()}
    fleet = Fleet(processes, is_starting)
    stack.callback(fleet.close)
    fleet.wait_until_attached()
    return fleet


def _destroy(actors: Collection[Any], posts: Sequence[Post] = ()) -> None:
    """Ask the driver actors to close, then kill them, which also ends their ranks."""
    if not ray.is_initialized():  # shut down already, which ended the actors
        return
    calls = [actor.close.remote() for actor in actors]
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=_STOP_S)
    for actor in actors:
        ray.kill(actor)
    if posts:
        release(posts)

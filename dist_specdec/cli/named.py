"""`dist-specdec start`, `status` and `stop`: engines that stay up on a Ray cluster."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

import typer

from dist_specdec.cli.console import progress_bar, say
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.cli.summary import announce_replicas
from dist_specdec.client.starting import await_ready, connect, plan_to_run
from dist_specdec.config.options import Options, load_options
from dist_specdec.errors import ConfigError
from dist_specdec.results import Status
from dist_specdec.runtime.selection import settle_runtime

Name = Annotated[str, typer.Argument(help="The engine's name.")]
Address = Annotated[
    str | None, typer.Option(help="The Ray cluster; by default RAY_ADDRESS, or one on this host.")
]


@flags_of(Options, "engine", "Engine", omit=["runtime"])
def start(name: Name, engine: Values, config: Config = None) -> None:
    """Load an engine on a Ray cluster and leave it running under a name."""
    from dist_specdec.runtime.ray.launch import open_detached

    options = load_options(config, engine)
    if settle_runtime(options).runtime != "ray" or not name:
        raise ConfigError("an engine that stays up needs a name and the ray runtime")
    plan = plan_to_run(options.model_copy(update={"address": options.address or "auto"}))
    announce_replicas(plan)
    with ExitStack() as stack, ExitStack() as undo, progress_bar("Loading") as progress:
        await_ready(open_detached(plan, name, stack, undo), progress)
        undo.pop_all()
    say(f"{name} is ready")


def status(name: Name, address: Address = None, as_json: Json = False) -> None:
    """Show a named engine's state, replicas and ranks. Exits 1 unless it is ready."""
    with connect(name, address) as engine:
        current = engine.status()
    print(json.dumps(asdict(current)) if as_json else _describe(name, current))
    if current.state != "ready":
        raise typer.Exit(1)


def stop(name: Name, address: Address = None) -> None:
    """Stop a named engine and free its resources. Open requests end with an error."""
    from dist_specdec.runtime.ray import launch

    launch.stop(name, address)
    say(f"{name} is stopped")


def _describe(name: str, status: Status) -> str:
    """The engine's state and load, then its driver and ranks, by replica if it has several."""
    lines = [
        f"{name}: {_state(status)}",
        f"{_load(status)}, up to {status.max_seq_len} tokens a sequence",
    ]
    if len(status.replicas) == 1:
        return "\n".join(lines + _processes(status.replicas[0]))
    for index, replica in enumerate(status.replicas):
        lines.append(f"replica {index}: {_state(replica)}, {_load(replica)}")
        lines += [f"  {line}" for line in _processes(replica)]
    return "\n".join(lines)


def _state(status: Status) -> str:
    return status.state + (f" ({status.error})" if status.error else "")


def _load(status: Status) -> str:
    return (
        f"{status.running} running, {status.waiting} waiting, KV {status.kv_usage:.0%} full, "
        f"{status.restarts} restarts"
    )


def _processes(replica: Status) -> list[str]:
    """A line for each of one replica's ranks, and for its driver."""
    lines = [
        f"rank {info.rank}: {info.role} on {info.host}, pid {info.pid}, {info.device}"
        for info in replica.ranks
    ]
    lines += [f"rank {rank} is silent" for rank in replica.silent_ranks]
    return lines + [f"driver: pid {pid}" for pid in replica.driver_pids]

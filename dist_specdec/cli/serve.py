"""`dist-specdec serve`: the HTTP server, in front of a new engine or a named one."""

import importlib.util
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from dist_specdec.cli.console import progress_bar, say
from dist_specdec.cli.flags import Config, Values, flags_of
from dist_specdec.cli.summary import announce_replicas
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.validation import validate
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError
from dist_specdec.runtime.selection import open_driver, torchrun_rank
from dist_specdec.server.options import ServerOptions, read_api_key

_EXTRA = ("llguidance", "prometheus_client", "starlette", "uvicorn")  # the `serve` extra's modules


@flags_of(Options, "engine", "Engine")
@flags_of(ServerOptions, "http", "Server")
def serve(
    engine: Values,
    http: Values,
    attach: Annotated[
        str | None, typer.Option(metavar="NAME", help="Serve this named engine; load none.")
    ] = None,
    config: Config = None,
) -> None:
    """Serve OpenAI's API. The API key, if any, is taken from DIST_SPECDEC_API_KEY."""
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise ConfigError(f"serving needs {missing[0]}; install this package's `serve` extra")
    if attach is not None:
        _check_attach(engine, config)
    # Like SIGTERM, until there is something to drain. A launcher may have left it ignored.
    signal.signal(signal.SIGUSR1, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        if torchrun_rank():  # this process only computes, and exits inside
            _on_signals(_stay_for_the_drain())
            launch(plan_to_run(load_options(config, engine)), stack)
        from dist_specdec.server.lifecycle import Server, base_url, listen

        options = validate(ServerOptions, http, ConfigError, "option")
        logging.getLogger("dist_specdec").setLevel(options.log_level.upper())
        key = read_api_key()
        listener = stack.enter_context(listen(options, key))
        driver = _open(engine, config, attach, stack)
        server = stack.enter_context(Server(driver, listener, options, key))
        _on_signals(lambda _: server.stop())  # only now, because joining Ray sets its own
        say(f"Listening on {base_url(listener)}")
        with progress_bar("Loading") as progress:
            name = server.load(progress)
        if name:
            say(f"Serving {name}")
            print(base_url(listener), flush=True)
            server.run()


def _check_attach(engine: Values, config: Path | None) -> None:
    """Refuse what `--attach` cannot honour: torchrun, and options for a new engine."""
    if torchrun_rank() is not None:
        raise ConfigError("--attach starts no ranks; run it without torchrun")
    given = sorted(engine.keys() - {"address"})
    if config:
        given.append("config")
    if given:
        flag = given[0].replace("_", "-")
        raise ConfigError(f"--attach takes the engine as it runs; leave out --{flag}")


def _open(engine: Values, config: Path | None, name: str | None, stack: ExitStack) -> DriverApi:
    """Start loading an engine, or attach to the one with this name."""
    if name is None:
        plan = plan_to_run(load_options(config, engine))
        announce_replicas(plan)
        return open_driver(plan, stack)
    from dist_specdec.runtime.ray.launch import attach

    return attach(name, engine.get("address"), stack)


def _stay_for_the_drain() -> Callable[[int], None]:
    """A signal handler for a rank other than 0, which ignores the signal once it has loaded.

    torchrun signals every rank at once, but rank 0 needs the others to finish its requests.
    """
    from dist_specdec.runtime.rank_service import loaded

    return lambda number: None if loaded.is_set() else sys.exit(128 + number)


def _on_signals(handle: Callable[[int], None]) -> None:
    """Handle the signals that stop a server.

    Slurm signals every process of a job step. They can all ignore SIGUSR1, but for the server.
    """
    for stop_signal in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(stop_signal, lambda number, _: handle(number))

"""Run a dist-specdec command as a job on a Ray cluster, through `ray job submit`.

--address is the job server: by default RAY_API_SERVER_ADDRESS, RAY_ADDRESS or
http://127.0.0.1:8265. This package, --config and --prompts are uploaded. Checkpoint folders and
--output are not: the cluster must have them at the same absolute paths.
"""

import json
import math
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import typer

import dist_specdec
from dist_specdec.cli.console import say
from dist_specdec.cli.main import app
from dist_specdec.config.options import load_options
from dist_specdec.config.validation import validate
from dist_specdec.errors import ConfigError
from dist_specdec.runtime.ray.preflight import check_job_server
from dist_specdec.runtime.ray.private import run_command
from dist_specdec.server.options import ServerOptions

_COMMANDS = ("generate", "serve", "start", "status", "stop")
_CHECKPOINTS = ("target", "adapter", "draft", "tokenizer_path")
_CLOSE_S = 15  # for a server that has drained to close its connections and its engine
_VENV = Path(__file__).resolve().parents[1] / ".venv" / "bin"
# The checkout's environment if the head node has it too, else the python on Ray's PATH there.
_ENTRYPOINT = ["sh", "-c", 'PATH=$0:$PATH exec python -m dist_specdec "$@"', str(_VENV)]


def main() -> None:
    """The program's own parser reads the arguments, so mistakes and --help need no cluster."""
    group: Any = typer.main.get_command(app)
    group.help = __doc__
    group.commands = {name: group.commands[name] for name in _COMMANDS}
    for name, command in group.commands.items():
        command.callback = partial(_submit, name)
    try:
        group.main(prog_name="launch/ray-job")
    except dist_specdec.Error as error:
        say(f"error: {error}")
        sys.exit(2)


def _submit(command: str, /, **given: Any) -> None:
    server = (
        given["address"]
        or os.environ.get("RAY_API_SERVER_ADDRESS")
        or os.environ.get("RAY_ADDRESS")
        or "http://127.0.0.1:8265"
    )
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"address": "auto"} | _stage(Path(folder), given)
        if "target" in given and not given.get("attach"):
            overrides |= _checkpoint_folders(given)
        if given.get("output"):
            overrides["output"] = os.path.abspath(given["output"])
            say(f"Results go to {overrides['output']} on the cluster's head node")
        elif command == "generate":
            say("Results go to the job's log, shown here; --output FILE keeps them and resumes")
        # Of two equal flags the last wins. `ray job submit` quotes every word for its shell.
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in overrides.items()]
        submit = ["job", "submit", "--address", server, "--working-dir", folder]
        if command == "serve":
            submit += ["--runtime-env-json", _time_to_drain(given)]
        try:
            check_job_server(server)
            run_command([*submit, "--", *_ENTRYPOINT, *sys.argv[1:], *flags])
        except ConnectionError as error:  # a refused token is one too
            raise ConfigError(f"cannot use Ray's job server at {server}: {error}") from None


def _time_to_drain(given: dict[str, Any]) -> str:
    """A runtime environment in which `ray job stop` waits for the drain, and not for only 3 s."""
    flags = {key: given[key] for key in ServerOptions.model_fields if given[key] is not None}
    drain_s = validate(ServerOptions, flags, ConfigError, "option").drain_timeout
    wait_s = math.ceil(drain_s) + _CLOSE_S
    return json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(wait_s)}})


def _stage(folder: Path, given: dict[str, Any]) -> dict[str, str]:
    """Fill the job's working directory. Returns the input files' names in it."""
    package = Path(dist_specdec.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    names = {}
    for key in ("config", "prompts"):
        if given.get(key):
            source = Path(given[key])
            names[key] = key + source.suffix
            try:
                (folder / names[key]).write_bytes(source.read_bytes())
            except OSError as error:
                raise ConfigError(f"cannot read {source}: {error.strerror}") from None
    return names


def _checkpoint_folders(given: dict[str, Any]) -> dict[str, str]:
    """The job runs in another directory, where a relative path would pass for a hub id."""
    flags = {key: given[key] for key in _CHECKPOINTS if given[key]}
    options = load_options(given["config"], flags)
    sources = {key: getattr(options, key) for key in _CHECKPOINTS}
    return {key: os.path.abspath(at) for key, at in sources.items() if at and os.path.isdir(at)}


if __name__ == "__main__":
    main()

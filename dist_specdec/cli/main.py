"""The program: its commands, and how errors become exit codes."""

import logging
import signal
import sys
import time
from typing import Annotated

import typer

from dist_specdec import __version__
from dist_specdec.cli import named
from dist_specdec.cli.bench import bench
from dist_specdec.cli.check import check
from dist_specdec.cli.console import LogHandler, guarded_stdout, say
from dist_specdec.cli.flags import HintingCommand
from dist_specdec.cli.generate import generate
from dist_specdec.cli.gpu_check import gpu_check
from dist_specdec.cli.plan import plan
from dist_specdec.cli.serve import serve
from dist_specdec.cli.translate import translate
from dist_specdec.errors import EngineError, Error
from dist_specdec.runtime.selection import torchrun_rank

_RANK_ZERO_FIRST_S = 5  # another rank holds its error back for this long, so that it shows once

app = typer.Typer(
    help="Tensor-parallel speculative decoding that never changes the target's output.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, translate, serve, bench, check, plan, gpu_check):
    app.command(cls=HintingCommand)(command)
for command in (named.start, named.status, named.stop):
    app.command(cls=HintingCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dist-specdec {__version__}")
        raise typer.Exit


@app.callback()
def _program_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release."),
    ] = False,
) -> None:
    """The options that come before a command. Their callbacks do the work."""


def main() -> None:
    """Run the command line. An `EngineError` exits with 1, and any other `Error` with 2."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # clean up first
    if not (rank := torchrun_rank()):
        logger = logging.getLogger("dist_specdec")
        logger.addHandler(LogHandler())
        logger.setLevel(logging.INFO)
    try:
        with guarded_stdout():
            app(prog_name="dist-specdec")
    except Error as error:
        if rank:  # if rank 0 has the same error, it reports it and torchrun ends this wait
            time.sleep(_RANK_ZERO_FIRST_S)
        say(f"error{f' on rank {rank}' if rank else ''}: {error}")
        sys.exit(1 if isinstance(error, EngineError) else 2)

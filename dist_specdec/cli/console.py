"""The standard streams: progress and messages on stderr, and a stdout that may fill up."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from dist_specdec.errors import ConfigError
from dist_specdec.runtime.selection import torchrun_rank


def say(message: str) -> None:
    """Print a message on stderr as it is: a user's brackets are never markup.

    A log that is full stops no work.
    """
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


class LogHandler(logging.Handler):
    """Shows log records through `say`, so that they appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


class _Stdout:
    """Standard output that is flushed at every write, where a failure becomes a `ConfigError`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            written = self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            _discard(self._stream)
            if isinstance(error, BrokenPipeError):  # as after `| head`; typer then exits quietly
                raise
            raise ConfigError(f"cannot write to standard output: {error.strerror}") from None
        return written


@contextmanager
def guarded_stdout() -> Iterator[None]:
    """A context in which printing a result either works or raises an error that says why."""
    if sys.stdout is None:  # closed by the caller, who then wants none
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a generated character
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(cast(TextIO, _Stdout(sys.stdout))):
        yield


def _discard(stream: TextIO) -> None:
    """Send a failed stream to the null device, or Python would try it again as it exits."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """A context that shows progress on stderr, and yields a function that takes the share done.

    A log file gets a line per quarter instead of a bar. Under torchrun, only rank 0 shows any.
    """
    if torchrun_rank():
        yield lambda share: None
    elif sys.stderr.isatty():
        columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        console = Console(stderr=True, soft_wrap=True)
        with Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),  # results that are piped must stay on stdout
        ) as bar:
            task = bar.add_task(label, total=1)
            yield lambda share: bar.update(task, completed=share)
    else:
        quarters: set[int] = set()

        def log(share: float) -> None:
            if int(4 * share) not in quarters:
                quarters.add(int(4 * share))
                say(f"{label}: {share:.0%}")

        yield log

"""Progress and messages, all on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from dist_specdec.runtime.selection import torchrun_rank


def say(message: str) -> None:
    """Text as it is: a user's brackets are never markup."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. A log file gets a line per quarter instead."""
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

"""What compare.py and perplexity.py share: their common flags, and loading one engine at a time."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from contestants import Contestant
from process import Worker, WorkerError


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("questions", type=Path, help="JSON Lines in Spec-Bench's format")
    add("contestants", nargs="+", type=Contestant.parse, help=Contestant.__doc__)
    add("--peers", type=Path, required=True, help="the folder given to setup.sh; logs go there")
    add("--python", default=sys.executable, help="the interpreter that has dist_specdec")
    add("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="as given to setup.sh")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as given to setup.sh")
    add("--max-seq-len", type=int, default=2048)
    add("--threads", type=int, default=2)
    return parser


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def started(
    contestant: Contestant, options: argparse.Namespace, role: str = "worker"
) -> Iterator[Worker]:
    """A contestant's process. On leaving, its memory is freed, and its converted files' too."""
    log(f"starting {contestant.worker_name}")
    logs = options.peers / "logs"
    logs.mkdir(exist_ok=True)
    path = logs / (re.sub(r"[^\w.-]", "_", f"{contestant.worker_name}.{role}") + ".log")
    with closing(Worker(contestant.command(options, role), contestant.environment, path)) as worker:
        yield worker
    for model in contestant.converted_models(options.peers) or ():
        _drop_from_page_cache(model)


def _drop_from_page_cache(model: Path) -> None:
    for path in model.iterdir() if model.is_dir() else [model]:
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(script: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Run a script so that a signal ends its worker too, and a worker's failure exits 2."""
    # Leaving by an exception runs the clean-up, which the default handlers would skip.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        script(options)
    except (WorkerError, OSError) as error:
        log(f"error: {error}")
        sys.exit(2)

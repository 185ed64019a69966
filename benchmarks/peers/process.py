"""The caller's side of a worker process."""

import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

REPLY_TIMEOUT_S = 900
EXIT_TIMEOUT_S = 20


class WorkerError(Exception):
    """A worker exited or hung."""


class Worker:
    """A process that holds one engine. Closing it ends all that it started."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._log = log
        self._started = time.perf_counter()
        # Should we be killed outright, it finds its stdin closed.
        with log.open("w") as stderr:
            self._process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                process_group=0,
            )
        self._root = psutil.Process(self._process.pid)
        self._tree = {self._root}

    def wait_until_loaded(self) -> dict[str, Any]:
        return self._receive() | {"startup_s": time.perf_counter() - self._started}

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive()

    def memory_gib(self) -> float:
        """Proportional set size: pages that several processes map are split between them."""
        total = 0
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**30

    def close(self) -> None:
        assert self._process.stdin
        try:
            self._note_descendants()
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(EXIT_TIMEOUT_S)
        finally:
            self._kill()

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], REPLY_TIMEOUT_S)[0]:
            raise WorkerError(f"no reply in {REPLY_TIMEOUT_S} s; see {self._log}")
        line = self._process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker exited; see {self._log}")
        self._note_descendants()
        return json.loads(line)

    def _note_descendants(self) -> None:
        """They are tracked as well as the group, because Ray starts groups of its own."""
        with suppress(psutil.NoSuchProcess):
            self._tree.update(self._root.children(recursive=True))

    def _kill(self) -> None:
        """End whatever is left, and wait, so that the next engine has the memory."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        psutil.wait_procs(list(self._tree), EXIT_TIMEOUT_S)

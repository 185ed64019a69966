"""A worker process that runs only while it is being timed."""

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
    """Between requests the worker is stopped, so that its spinning threads slow nobody else."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._log = log
        self._started = time.perf_counter()
        # Its own group within our session: should we be killed outright, the kernel hangs up on
        # a stopped group, and a running one finds its stdin closed.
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
        self._signal(signal.SIGCONT)
        time.sleep(0.2)  # Overdue timers and heartbeats fire before the clock starts.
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
            self._signal(signal.SIGCONT)
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(EXIT_TIMEOUT_S)
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], REPLY_TIMEOUT_S)[0]:
            raise WorkerError(f"no reply in {REPLY_TIMEOUT_S} s; see {self._log}")
        line = self._process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker exited; see {self._log}")
        self._signal(signal.SIGSTOP)
        return json.loads(line)

    def _signal(self, number: signal.Signals) -> None:
        # Descendants are tracked as well as the group, because Ray starts groups of its own.
        with suppress(psutil.NoSuchProcess):
            self._tree.update(self._root.children(recursive=True))
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

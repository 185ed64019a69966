"""Running a part of `gpu-check` in processes of its own.

An illegal address ruins a process's CUDA context, and a broken collective hangs rather than fails.
So the process that prints and reports computes nothing, and kills a part that makes no progress.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dist_specdec.tools.gpu_check.checks import Check, Finding, finding_for, run_check

_SET_UP = "set-up"  # the name of a finding from before a part's first check
_SET_UP_S = 120  # for a process to start and import torch, perhaps from a network drive
_GRACE_S = 10  # once a rank has failed a check, its peers may be waiting for it in a collective
_EXIT_S = 30  # for a killed process to go, and the driver to free its GPU memory
_DUMP_AT = 0.9  # of the deadline: a process that is still in a check then prints its stacks


@dataclass(frozen=True)
class Place:
    """Where one of a part's processes runs."""

    kind: str  # of device: "cuda", or "cpu" in a rehearsal
    rank: int  # among the part's processes, and so the number of its GPU
    scratch: Path  # a folder that they share, removed afterwards even if they crash


@dataclass(frozen=True)
class Part:
    """A series of checks that share a process, or one process for each of several ranks."""

    name: str
    cases: Callable[[Place], Iterable[Check]]  # called in each process, so it must be picklable
    ranks: int = 1
    deadline_s: float = 240  # for each check, the first of which may compile a whole engine
    skipped: str | None = None  # why this machine cannot run it


def run_part(part: Part, kind: str) -> Generator[Finding, None, None]:
    """Run a part on devices of this kind, and yield each check's finding as it comes.

    A check passes if it does on every rank. One that crashes or hangs fails, and ends the part.
    """
    if part.skipped:
        yield Finding(_SET_UP, "skipped", error=part.skipped)
        return
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        workers = [_Worker(part, Place(kind, rank, scratch), stack) for rank in range(part.ranks)]
        listings, lost = _hear_all(workers, _SET_UP, _SET_UP_S)
        if lost or any(isinstance(listing, Finding) for listing in listings):
            yield _merged([each for each in listings if isinstance(each, Finding)], labelled=False)
            return
        for name in listings[0]:
            if lost:
                yield Finding(name, "skipped", error="an earlier check ended this part")
            else:
                findings, lost = _hear_all(workers, name, part.deadline_s)
                yield _merged(findings, labelled=part.ranks > 1)


class _Worker:
    """One of a part's processes, as its parent sees it. Closing `stack` kills it."""

    def __init__(self, part: Part, place: Place, stack: ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, sender = context.Pipe(duplex=False)
        self._process: BaseProcess = context.Process(target=_work, args=(part, place, sender))
        self._process.start()
        stack.callback(self._kill)
        sender.close()  # so that the pipe ends when the process does

    def fate(self) -> str:
        """How the process ended, once its pipe has."""
        self._process.join(_EXIT_S)
        code = self._process.exitcode
        if code is not None and code < 0:
            return f"the process was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"the process exited with code {code}"

    def _kill(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_S)
        self.pipe.close()


def _hear_all(workers: list[_Worker], name: str, seconds: float) -> tuple[list[Any], bool]:
    """The next message of every worker, by rank, and whether any of them died or hung.

    A failed finding of this `name` stands in for the message of one that did.
    """
    began = time.monotonic()
    deadline = began + seconds
    waiting: dict[Any, _Worker] = {worker.pipe: worker for worker in workers}
    messages: dict[_Worker, Any] = {}
    died = False
    while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
        for pipe in ready:
            worker = waiting.pop(pipe)
            try:
                message = worker.pipe.recv()
            except (EOFError, OSError):
                died = True
                message = Finding(name, "failed", time.monotonic() - began, worker.fate())
            messages[worker] = message
            if isinstance(message, Finding) and message.verdict != "ok":
                deadline = min(deadline, time.monotonic() + _GRACE_S)
    waited = time.monotonic() - began
    hung = Finding(name, "failed", waited, f"no answer in {waited:.0f} s")
    return [messages.get(worker, hung) for worker in workers], died or bool(waiting)


def _merged(findings: list[Finding], labelled: bool) -> Finding:
    """One finding for all ranks': the worst, with each distinct error, `labelled` with its rank."""
    worst = max(findings, key=lambda each: ("ok", "skipped", "failed").index(each.verdict))
    errors: dict[str, str] = {}
    for rank, finding in enumerate(findings):
        if error := finding.error:
            errors.setdefault(error, f"Rank {rank}: {error}" if labelled else error)
    return replace(worst, error="\n".join(errors.values()) or None)


def _work(part: Part, place: Place, parent: Connection) -> None:
    """A worker's whole life. It sends the names of its checks, and then a finding for each."""
    os.dup2(sys.stderr.fileno(), 1)  # NCCL and compilers print, but stdout is for results
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    faulthandler.enable()
    try:
        checks = list(part.cases(place))
    except Exception as error:
        parent.send(finding_for(_SET_UP, error, 0.0, []))
        return
    parent.send([name for name, _ in checks])
    for check in checks:
        faulthandler.dump_traceback_later(_DUMP_AT * part.deadline_s)
        parent.send(run_check(check))
    faulthandler.cancel_dump_traceback_later()


def _exit_with_parent() -> None:
    """Do not hold a GPU on behalf of a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)

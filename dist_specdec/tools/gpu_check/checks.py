"""A check, and running one to a verdict."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dist_specdec import notices
from dist_specdec.driver.speculation import collapse

Figures = dict[str, float]  # what a timing measured; each key ends in its unit, if it has one
# A name, and a function that raises if the check fails. That of a timing returns its figures.
Check = tuple[str, Callable[[], Figures | None]]
Verdict = Literal["ok", "failed", "skipped"]

_PACKAGE = "dist_specdec"
_FRAMES_SHOWN = 4  # of an error's traceback: enough to tell which kernel or collective raised it


class Skipped(Exception):
    """Raised by a check that cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Finding:
    """What came of one check."""

    name: str
    verdict: Verdict
    seconds: float = 0.0
    error: str | None = None  # why it failed, or why it was skipped
    figures: Figures | None = None


def run_check(check: Check) -> Finding:
    """Run a check in this process.

    A warning in the package's log fails it, since that is how an engine tells of falling back from
    Triton, graphs or peer memory: its output would be right, and prove nothing about them.
    """
    name, function = check
    logger, warnings = logging.getLogger(_PACKAGE), _Warnings()
    logger.addHandler(warnings)
    began = time.perf_counter()
    try:
        figures = function()
    except Exception as error:
        return finding_for(name, error, time.perf_counter() - began, warnings.messages)
    finally:
        logger.removeHandler(warnings)
    seconds = time.perf_counter() - began
    if warnings.messages:
        return Finding(name, "failed", seconds, "\n".join(warnings.messages), figures)
    return Finding(name, "ok", seconds, figures=figures)


def finding_for(name: str, error: Exception, seconds: float, warnings: list[str]) -> Finding:
    """The finding of a check that raised. A failure's whole traceback goes to stderr."""
    if (reason := _reason_to_skip(error)) and not warnings:
        return Finding(name, "skipped", seconds, reason)
    traceback.print_exception(error)
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES_SHOWN:]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    lines = [*warnings, f"{type(error).__name__}: {error}", f"at {places}"]
    return Finding(name, "failed", seconds, "\n".join(lines))


def _reason_to_skip(error: Exception) -> str | None:
    if isinstance(error, Skipped):
        return str(error)
    # An installed package that lacks a module is of a release that we do not work with.
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return f"the package {error.name} is not installed"
    return None


class _Warnings(logging.Handler):
    """Collects warnings, but for the two that a sound run gives."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        on_timer = isinstance(threading.current_thread(), threading.Timer)
        announces_slow_start = record.name == notices.log.name and on_timer
        blames_random_drafter = record.name == collapse.log.name
        if not (announces_slow_start or blames_random_drafter):
            self.messages.append(f"The engine warned: {self.format(record)}")

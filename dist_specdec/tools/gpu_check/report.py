"""The JSON report of `gpu-check`, which a user can send on: it names no host, user or folder."""

import contextlib
import getpass
import json
import os
import platform
import re
import socket
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from dist_specdec.errors import ConfigError
from dist_specdec.tools.gpu_check.checks import Finding
from dist_specdec.version import __version__

FORMAT = 1  # the report's version
_DRIVER_VERSION = Path("/sys/module/nvidia/version")
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/'\"]+/)+")  # those of an absolute path
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


class Report:
    """The findings so far. The file is rewritten with each, so an interrupted run loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.content: dict[str, Any] = {
            "format": FORMAT,
            "passed": None,  # until the run is over
            "versions": _versions(),
            "gpus": [_describe_gpu(index) for index in range(torch.cuda.device_count())],
            "checks": [],
            "timings": [],
        }
        self._write()

    def add(self, part: str, finding: Finding) -> None:
        names = {"part": part, "name": finding.name}
        error = finding.error and anonymous(finding.error)
        seconds = round(finding.seconds, 2)
        self.content["checks"].append(
            names | {"verdict": finding.verdict, "seconds": seconds, "error": error}
        )
        if finding.figures:
            self.content["timings"].append({**names, **finding.figures})
        self._write()

    def finish(self, passed: bool) -> None:
        self.content["passed"] = passed
        self._write()

    def _write(self) -> None:
        try:
            self._path.write_text(json.dumps(self.content, indent=1) + "\n")
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None


def anonymous(text: str) -> str:
    """An error's text without folders, IPv4 addresses, this host's name or this user's."""
    if (home := os.path.expanduser("~")) != "/":
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text)  # it may have spaces in it
    text = _ADDRESS.sub("<address>", _FOLDERS.sub(".../", text))
    host = re.escape(socket.gethostname().partition(".")[0])
    text = _without(rf"{host}(?:\.[a-z][\w-]*)*", "<host>", text)  # with any domain
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        text = _without(re.escape(getpass.getuser()), "<user>", text)
    return text


def _without(pattern: str, stand_in: str, text: str) -> str:
    """Replace a name, even within `torchinductor_name`, but not within a longer word."""
    return re.sub(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", stand_in, text, flags=re.IGNORECASE)


def _versions() -> dict[str, str | None]:
    """The releases of all that lies between the engine and a GPU. None for what is absent."""
    triton = driver = nccl = None
    with contextlib.suppress(metadata.PackageNotFoundError):
        triton = metadata.version("triton")
    with contextlib.suppress(OSError):
        driver = _DRIVER_VERSION.read_text().strip()
    if torch.distributed.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return {
        "dist_specdec": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "cuda": torch.version.cuda,
        "nccl": nccl,
        "driver": driver,
    }


def _describe_gpu(index: int) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(index)
    return {
        "name": gpu.name,
        "capability": f"sm_{gpu.major}{gpu.minor}",
        "memory_bytes": gpu.total_memory,
        "multiprocessors": gpu.multi_processor_count,
    }

"""`--output`: a JSON Lines file of results that a later run resumes."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from dist_specdec.errors import ConfigError
from dist_specdec.spec.plan import Plan
from dist_specdec.spec.request import Request

FORMAT = 1
_SAMPLES = 256
_OPENING = b'{"format": '


def fingerprints(plan: Plan, requests: Iterable[Request]) -> list[str]:
    """Of what decides each result. Defaults are left out, so that new ones change nothing.

    The target is known by samples of its weight files, since a path says nothing of its contents.
    """
    model = hashlib.sha256(plan.dtype.encode())
    if plan.options.kv_cache_dtype != "auto":
        model.update(plan.options.kv_cache_dtype.encode())
    tensors = plan.target.tensors.values()
    if plan.options.load_format == "random":
        model.update(repr([plan.target.shape, [(t.dtype, t.nbytes) for t in tensors]]).encode())
    for path in sorted({tensor.file for tensor in tensors if tensor.file}):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                model.update(file.read(4096))
    marks = []
    for request in requests:
        params = request.params.model_dump(exclude_defaults=True, exclude={"chain", "trace"})
        content = json.dumps([model.hexdigest(), request.prompt, params], sort_keys=True)
        marks.append(hashlib.sha256(content.encode()).hexdigest()[:16])
    return marks


class OutputFile:
    """`finished` holds the indices that need no new run. Failed prompts are run again."""

    def __init__(self, path: Path, fingerprints: Sequence[str]) -> None:
        self._path, self._fingerprints = path, fingerprints
        self.finished: set[int] = set()
        try:
            self._file = self._open(path)
            self._file.seek(0)
            content = self._file.read()
            kept = b"".join(self._keep(content))
            if kept != content:
                self._rewrite(kept)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def append(self, record: dict[str, Any]) -> None:
        header = {"format": FORMAT, "request": self._fingerprints[record["index"]]}
        try:
            _write(self._file, json.dumps(header | record).encode() + b"\n")
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `append` has reported it
            self._file.close()

    def _keep(self, content: bytes) -> list[bytes]:
        lines, kept = content.split(b"\n"), []
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                version, index, request = record["format"], record["index"], record["request"]
            except (ValueError, KeyError, TypeError):
                torn = number == len(lines) and _OPENING.startswith(line[: len(_OPENING)])
                if torn or not line.strip():
                    continue
                raise self._refusal(number, "is not a result") from None
            if version != FORMAT:
                raise self._refusal(
                    number, f"has format {version}, and this release reads {FORMAT}"
                )
            if index not in range(len(self._fingerprints)) or request != self._fingerprints[index]:
                raise self._refusal(
                    number, "is for another prompt, target, dtype or set of parameters"
                )
            if not record.get("error") and index not in self.finished:
                self.finished.add(index)
                kept.append(line + b"\n")
        return kept

    def _rewrite(self, content: bytes) -> None:
        """In one step, so that a kill at this moment loses nothing."""
        path = self._path.resolve()
        staged = path.with_name(f"{path.name}.{os.getpid()}.partial")
        old, self._file = self._file, self._open(staged)
        with old:
            os.fchmod(self._file.fileno(), os.fstat(old.fileno()).st_mode)
            _write(self._file, content)
            staged.replace(path)

    def _open(self, path: Path) -> BinaryIO:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file; to pipe results, use --json")
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ConfigError(f"another run is writing {self._path}") from None
        except OSError:  # some cluster file systems have no locks
            pass
        return file

    def _refusal(self, line: int, problem: str) -> ConfigError:
        self.close()
        return ConfigError(
            f"cannot resume {self._path}: line {line} {problem}. "
            "The file is unchanged; choose another --output"
        )


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())

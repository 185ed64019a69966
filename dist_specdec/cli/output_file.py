"""`--output`: a JSON Lines file of results that a later run resumes."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.errors import ConfigError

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
    tensors = [*plan.target.tensors.values(), *filter(None, [plan.target.tied_copy])]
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
            self._tidy(self._file.read())
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def append(self, record: dict[str, Any]) -> None:
        header = {"format": FORMAT, "request": self._fingerprints[record["index"]]}
        try:
            _write(self._file, json.dumps(header | record).encode() + b"\n")
        except OSError as error:
            raise ConfigError(
                f"cannot write {self._path}: {error.strerror}; the same command resumes it"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `append` has reported it
            self._file.close()

    def _tidy(self, content: bytes) -> None:
        """Leave only the finished results in the file, without needing room for a copy."""
        lines = io.BytesIO(content).readlines()
        stale = self._sort_out(lines)
        self._remove_staged_copies()
        while len(lines) - 1 in stale:
            lines.pop()
            stale.remove(len(lines))
        if (size := sum(map(len, lines))) < len(content):
            self._file.truncate(size)
        if stale:
            try:
                self._replace(b"".join(line for at, line in enumerate(lines) if at not in stale))
            except OSError:  # no room for a copy, or no right to make one in that folder
                with contextlib.suppress(OSError):  # a copy-on-write disk has no room for this
                    self._blank(lines, stale)
        if lines and not lines[-1].endswith(b"\n"):
            _write(self._file, b"\n")

    def _sort_out(self, lines: list[bytes]) -> set[int]:
        """Fill `finished`. Returns the places of blank, torn, failed and repeated lines."""
        stale = set(range(len(lines)))
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                version, index, request = record["format"], record["index"], record["request"]
            except (ValueError, KeyError, TypeError):
                if _is_torn(line) or not line.strip():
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
                stale.remove(number - 1)
        return stale

    def _replace(self, content: bytes) -> None:
        """Swap the file for a copy with this content, in one step, so that a kill loses nothing."""
        path = self._path.resolve()
        staged = path.with_name(f"{path.name}.{os.getpid()}.partial")
        copy = self._open(staged)
        try:
            os.fchmod(copy.fileno(), os.fstat(self._file.fileno()).st_mode)
            _write(copy, content)
            staged.replace(path)
            copy, self._file = self._file, copy
        finally:
            staged.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # closing repeats a failed write
                copy.close()

    def _blank(self, lines: list[bytes], stale: set[int]) -> None:
        """Overwrite stale lines with spaces, which JSON allows before the next result."""
        with self._path.open("r+b") as file:
            for at, line in enumerate(lines):
                if at in stale:
                    _write(file, b" " * len(line))
                else:
                    file.seek(len(line), os.SEEK_CUR)

    def _remove_staged_copies(self) -> None:
        """Those of runs that were killed in `_replace`. They hold nothing that the file lacks."""
        path = self._path.resolve()
        staged = re.compile(re.escape(path.name) + r"\.\d+\.partial")
        with contextlib.suppress(OSError):
            for each in path.parent.iterdir():
                if staged.fullmatch(each.name):
                    each.unlink()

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


def _is_torn(line: bytes) -> bool:
    """Whether a line that does not parse is a result whose writing or blanking was cut short."""
    if line.endswith(b"\n"):
        return line.startswith(b" ") and line.endswith(b"}\n")
    return _OPENING.startswith(line.strip(b" \0")[: len(_OPENING)])  # a power cut leaves zeros


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())

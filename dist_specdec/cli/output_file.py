"""`--output`: a JSON Lines file of results that a later run resumes."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from dist_specdec.checkpoint.weight_files import ADAPTER
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.errors import ConfigError

FORMAT = 1
# These three are part of the stored format: with other values, no earlier file would resume.
_SAMPLES = 256  # from each weight file, evenly spaced
_SAMPLE_BYTES = 4096
_FINGERPRINT_DIGITS = 16

_OPENING = b'{"format": '  # of every line


def fingerprints(plan: Plan, requests: Iterable[Request]) -> list[str]:
    """A hash for each request of all that decides its result. Output files store these.

    Defaults are left out, so that new ones change nothing. The target is known by samples of its
    weight files, since a path says nothing of its contents.
    """
    model = hashlib.sha256(plan.dtype.encode())
    if plan.options.kv_cache_dtype != "auto":
        model.update(plan.options.kv_cache_dtype.encode())
    if plan.options.quantize != "none":
        model.update(plan.options.quantize.encode())
    tensors = [*plan.target.tensors.values(), *filter(None, [plan.target.tied_copy])]
    if plan.options.load_format == "random":
        model.update(repr([plan.target.shape, [(t.dtype, t.nbytes) for t in tensors]]).encode())
    files = {tensor.file for tensor in tensors if tensor.file}
    if updates := [tensor.update for tensor in tensors if tensor.update]:
        model.update(repr([update.scale for update in updates]).encode())
        files |= {update.a.file for update in updates if update.a.file}
    for path in sorted(files, key=lambda path: (path.name == ADAPTER, path)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                model.update(file.read(_SAMPLE_BYTES))
    digests = []
    for request in requests:
        params = request.params.model_dump(
            exclude_defaults=True, exclude={"chain", "tree", "trace"}
        )
        parts = [model.hexdigest(), _stored_form(request), params]
        if request.calls:  # the tool calls that a batch line enforces
            parts.append(asdict(request.calls))
        content = json.dumps(parts, sort_keys=True)
        digests.append(hashlib.sha256(content.encode()).hexdigest()[:_FINGERPRINT_DIGITS])
    return digests


def _stored_form(request: Request) -> Any:
    """The prompt as fingerprints have always seen it: with each message's parts run together."""
    if isinstance(request.prompt, str):
        return request.prompt
    return [
        item | {"content": "".join(part["text"] for part in item["content"])}
        if isinstance(item, dict) and isinstance(item.get("content"), list)
        else item
        for item in request.prompt
    ]


class OutputFile:
    """The locked file to which `generate` appends results, after checking those that it holds.

    `finished` holds the indices of the prompts that need no new run. Failed prompts are run again.
    `ids` are the input's own, if any. No fingerprint covers them, and a line need not have one.
    """

    def __init__(self, path: Path, fingerprints: Sequence[str], ids: Sequence[Any] = ()) -> None:
        self._path = path
        self._fingerprints = fingerprints
        self._ids = dict(enumerate(ids))
        self.finished: set[int] = set()
        try:
            self._file = self._open(path)
            self._file.seek(0)
            self._tidy(self._file.read())
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def append(self, record: dict[str, Any]) -> None:
        """Add one result as a line, and wait until it is on the disk."""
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
            stored_id, input_id = record.get("id"), self._ids.get(index)
            if None not in (stored_id, input_id) and str(stored_id) != str(input_id):
                raise self._refusal(
                    number, f"has id {stored_id!r:.80}, but its prompt now has {input_id!r:.80}"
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
        """Delete what runs left that were killed in `_replace`. The file lacks nothing of it."""
        path = self._path.resolve()
        staged = re.compile(re.escape(path.name) + r"\.\d+\.partial")
        with contextlib.suppress(OSError):
            for sibling in path.parent.iterdir():
                if staged.fullmatch(sibling.name):
                    sibling.unlink()

    def _open(self, path: Path) -> BinaryIO:
        """Open a file for reading and appending, and lock it against other runs."""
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
        """Close the file, and make the error that says why it cannot be resumed."""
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
    """Write through to the disk."""
    file.write(data)
    file.flush()
    os.fsync(file.fileno())

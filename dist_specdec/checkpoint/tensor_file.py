"""Reading parts of a safetensors file, in no more memory than those parts take.

The format is an 8-byte length, a JSON header of that length, and the tensors' bytes in row-major
order. The safetensors library maps a whole file, which fails for one that is larger than memory,
and its `pread` backend reads a whole tensor for any slice of it, on every rank.
"""

import hashlib
import json
import math
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BufferedReader
from itertools import zip_longest
from pathlib import Path

import numpy as np
from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from dist_specdec.config.tensors import BITS, FileStamp, StoredTensor
from dist_specdec.errors import CheckpointError

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_ALIGNMENT = 64
_BYTES_AT_ONCE = 1 << 22  # of rows that are read only to be cut or compared
_SAMPLES = 64  # of each kind in a file's stamp. Each is a read, at every start and on every rank
_SAMPLE_BYTES = 4096
# A tensor of any other type can be listed, and so be refused by name.
_ITEM_BYTES = {dtype: bits // 8 for dtype, bits in BITS.items() if bits >= 8}


class Entry(BaseModel):
    """A tensor as the header describes it. The offsets count from the header's end."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_ENTRIES = TypeAdapter(dict[str, Entry])
_METADATA = TypeAdapter(dict[str, str])


class TensorFile:
    """A safetensors file whose header has been checked. `entries` are in the file's order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int] | None = None
        with self._opened() as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            self._start = _LENGTH_BYTES + length
            if length > _LONGEST_HEADER or self._start > size:
                raise self._damaged("it has no whole header")
            try:
                header = dict(json.loads(file.read(length)))
                self.metadata = _METADATA.validate_python(header.pop("__metadata__", None) or {})
                entries = _ENTRIES.validate_python(header)
            except (ValueError, TypeError, RecursionError):
                raise self._damaged("its header is not a list of tensors") from None
        self.entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
        self._check_offsets(size)

    @cached_property
    def stamp(self) -> FileStamp | None:
        """What identifies this save of the file, from its header and under a megabyte of samples.

        Some are evenly spread. The others are the ends of the largest tensors, where an embedding
        has a fine-tune's added tokens, and of the smallest, such as norms, which the first miss.
        """
        if self._version is None:  # it is on the hub, and not downloaded yet
            return None
        size, modified_ns = self._version
        listed = [(name, entry.dtype, entry.shape) for name, entry in self.entries.items()]
        digest = hashlib.sha256(json.dumps(listed).encode())
        layout = hashlib.sha256(json.dumps(sorted(listed)).encode()).hexdigest()
        spans = [entry.data_offsets for entry in self.entries.values()]
        spans.sort(key=lambda span: span[1] - span[0])
        ends = {end for _, end in spans[:_SAMPLES] + spans[-_SAMPLES:]}
        ends |= {(size - self._start) * n // _SAMPLES for n in range(_SAMPLES)}
        with self._opened() as file:
            for end in sorted(ends):
                length = min(end, _SAMPLE_BYTES)
                digest.update(os.pread(file.fileno(), length, self._start + end - length))
            changed_ns = os.fstat(file.fileno()).st_ctime_ns
        return FileStamp(digest.hexdigest(), layout, modified_ns, changed_ns, socket.gethostname())

    def check_lists(self, tensor: StoredTensor) -> None:
        """Raise a `CheckpointError` unless the file has the tensors that it had beside `tensor`."""
        if tensor.stamp and self.stamp and tensor.stamp.layout != self.stamp.layout:
            raise self._changed()

    def check_holds(self, tensor: StoredTensor) -> None:
        """Raise a `CheckpointError` if samples show other values than when `tensor` was listed.

        That is a quick refusal, and no proof: see `checksums.py`.
        """
        if tensor.stamp and self.stamp and tensor.stamp.digest != self.stamp.digest:
            raise self._changed()

    def check_untouched(self, tensor: StoredTensor) -> None:
        """Like `check_holds`, but a new modification time on the same host is a change too."""
        self.check_holds(tensor)
        then, now = tensor.stamp, self.stamp
        if then and now and then.host == now.host and then.modified_ns != now.modified_ns:
            raise self._changed()

    def read(
        self, name: str, rows: range | None = None, columns: range | None = None
    ) -> np.ndarray:
        """Spans of a tensor's first two dimensions, as unsigned integers of its items' size."""
        return self._read(self.entries[name], rows, columns)

    def read_stacked(self, name: str, rows: range, columns: range | None = None) -> np.ndarray:
        """The same for `[count, rows, columns]`, taken as one matrix with the rows of all."""
        entry = self.entries[name]
        count, rows_each, width = entry.shape
        matrix = entry.model_copy(update={"shape": (count * rows_each, width)})
        return self._read(matrix, rows, columns)

    def _read(self, entry: Entry, rows: range | None, columns: range | None) -> np.ndarray:
        count, *row_shape = entry.shape or (1,)
        rows = range(count) if rows is None else rows
        item = np.dtype(f"<u{_ITEM_BYTES[entry.dtype]}")
        row_bytes = math.prod(row_shape) * item.itemsize
        with self._opened() as file:
            file.seek(self._start + entry.data_offsets[0] + rows.start * row_bytes)
            if columns is None or len(columns) == row_shape[0]:
                values = self._next(file, [len(rows), *row_shape], item)
                return values if entry.shape else values.reshape(())
            values = _aligned([len(rows), len(columns), *row_shape[1:]], item)
            step = max(1, _BYTES_AT_ONCE // row_bytes)
            for first in range(0, len(rows), step):
                part = values[first : first + step]
                whole_rows = self._next(file, [len(part), *row_shape], item)
                part[:] = whole_rows[:, columns.start : columns.stop]
            return values

    def integers(self, name: str) -> np.ndarray:
        """The values of an I32 or I64 tensor."""
        values = self.read(name)
        return values.view(f"<i{values.itemsize}")

    def chunks(self, name: str) -> Iterator[bytes]:
        """A tensor's bytes, a few megabytes at a time."""
        start, end = self.entries[name].data_offsets
        with self._opened() as file:
            file.seek(self._start + start)
            for position in range(start, end, _BYTES_AT_ONCE):
                yield file.read(min(_BYTES_AT_ONCE, end - position))

    def _check_offsets(self, size: int) -> None:
        """Tensors lie end to end, up to the end of the file."""
        position = 0
        for name, entry in self.entries.items():
            start, end = entry.data_offsets
            item = _ITEM_BYTES.get(entry.dtype)
            if start != position or (item and end - start != item * math.prod(entry.shape)):
                raise self._damaged(f"the offsets of tensor {name} are wrong")
            position = end
        if self._start + position != size:
            raise self._damaged(f"it has {size:,} bytes, not {self._start + position:,}")

    def _next(self, file: BufferedReader, shape: list[int], item: np.dtype) -> np.ndarray:
        values = _aligned(shape, item)
        if file.readinto(values.data) != values.nbytes:
            raise self._damaged("it ended while it was being read")
        return values

    @contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        """The file, if it is still the one whose header was read."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                version = status.st_size, status.st_mtime_ns
                if self._version not in (None, version):
                    raise CheckpointError(f"{self.path} changed while it was being loaded")
                self._version = version
                yield file
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since the engine checked it")

    def _damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path.name} is truncated or damaged; fetch it again ({reason})"
        )


def _aligned(shape: list[int], item: np.dtype) -> np.ndarray:
    """An empty array that is aligned as torch's are, since a BLAS may round differently if not."""
    size = math.prod(shape) * item.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(item).reshape(shape)


def check_not_saved_over(tensors: Iterable[StoredTensor]) -> None:
    """Raise a `CheckpointError` if a file was written to since this host listed these tensors.

    Ranks that have just read it may then hold parts of two saves.
    """
    for path, part in one_from_each_local_file(tensors):
        if part.stamp and part.stamp.host == socket.gethostname() and path.exists():
            TensorFile(path).check_untouched(part)


def one_from_each_local_file(tensors: Iterable[StoredTensor]) -> list[tuple[Path, StoredTensor]]:
    """Each file that these tensors or their parts lie in, with one that has its stamp.

    The files of a hub commit are left out: they never change, and can always be fetched again.
    """
    parts = (part for tensor in tensors for part in tensor.with_parts())
    distinct = {(part.file, part.stamp): part for part in parts}.values()
    return [(part.file, part) for part in distinct if part.file and os.path.isabs(part.source)]


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors are stored bit for bit alike. Reading stops at the first difference.

    Those that are not downloaded yet are taken to be: planning asks again once they are.
    """
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (first.file and second.file):
        return True
    ours, theirs = _parts(first), _parts(second)
    return len(ours) == len(theirs) and all(map(_same_bytes, ours, theirs))


def _parts(tensor: StoredTensor) -> list[StoredTensor]:
    """The tensor itself, and its scales and zeros if it has them."""
    how = tensor.quantization
    return [tensor, *filter(None, [how.scales, how.zeros] if how else [])]


def _same_bytes(first: StoredTensor, second: StoredTensor) -> bool:
    assert first.file and second.file
    ours = TensorFile(first.file).chunks(first.name)
    theirs = TensorFile(second.file).chunks(second.name)
    return all(one == other for one, other in zip_longest(ours, theirs))

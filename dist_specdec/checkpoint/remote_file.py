"""A safetensors file on the hub, read in parts, so that it is checked before it is downloaded."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dist_specdec.checkpoint.tensor_file import TensorFile

if TYPE_CHECKING:
    from dist_specdec.checkpoint.hub import Snapshot

_BLOCK = 256 << 10  # bytes a request: enough for most headers, and the small tensors after them


def open_remote(snapshot: "Snapshot", name: str) -> TensorFile | None:
    """The file with its header read. None if the hub does not serve parts of it."""
    if (first := snapshot.read(name, 0, _BLOCK)) is None:
        return None
    return _RemoteTensorFile(snapshot, name, *first)


class _RemoteTensorFile(TensorFile):
    """Its `path` is where the file will be once it is downloaded."""

    def __init__(self, snapshot: "Snapshot", name: str, first_block: bytes, size: int) -> None:
        blocks = _Blocks(snapshot, name, first_block, size)
        self._stream: io.BufferedReader = io.BufferedReader(blocks)
        super().__init__(snapshot.path / name)

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        yield self._stream


class _Blocks(io.RawIOBase):
    """A seekable stream that asks the hub for each block that is read, once."""

    def __init__(self, snapshot: "Snapshot", name: str, first_block: bytes, size: int) -> None:
        self._snapshot = snapshot
        self.name = name
        self._blocks = {0: first_block}
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        index, start = divmod(self._position, _BLOCK)
        if index not in self._blocks:
            served = self._snapshot.read(self.name, index * _BLOCK, _BLOCK)
            self._blocks[index] = served[0] if served else b""
        part = self._blocks[index][start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

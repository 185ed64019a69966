"""Reading slices of a checked checkpoint's tensors onto a device."""

import os
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dist_specdec.checkpoint import random_values
from dist_specdec.checkpoint.checksums import Checksums
from dist_specdec.checkpoint.merging import merged
from dist_specdec.checkpoint.quantization.repacking import read_parts
from dist_specdec.checkpoint.quantization.rounding import rounded_parts
from dist_specdec.checkpoint.quantization.slicing import covering, group_within
from dist_specdec.checkpoint.tensor_file import TensorFile, one_from_each_local_file
from dist_specdec.checkpoint.weight_files import fetch_planned
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.sharding import INPUTS
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.notices import announced_if_slow

_TYPES = random_values.FLOAT_TYPES | {
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Weights:
    """The values of one checkpoint's tensors, read on demand. A `Shard` chooses the slices.

    `on_read` is called before each read. On the meta device, no file is opened. What is read is
    noted in `checksums`. The files of a model that only `drafts` may have been saved over with
    other values, since those change no output.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        on_read: Callable[[StoredTensor], None],
        checksums: Checksums | None = None,
        drafts: bool = False,
    ) -> None:
        self.manifest = checkpoint.manifest
        self._tensors = checkpoint.tensors
        self._device = device
        self._on_read = on_read
        self._files: dict[Path, TensorFile] = {}
        self._drafts = drafts
        checksums = checksums or Checksums()
        self._reads = checksums.draft if drafts else checksums.target
        self._crc = 0  # of the bytes that have been read for the present slice

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def read(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor:
        """A tensor's given spans of its leading dimensions. Only those are held in memory.

        A quantized matrix is expanded if the manifest keeps it in fp32, as it does a router.
        """
        stored = self._tensors[name]
        if stored.quantization and self.manifest[name].fp32:
            matrix = self.matrix(name, dtype, *spans)
            assert isinstance(matrix, Quantized)
            return matrix.expand().to(dtype)
        if stored.quantization:
            raise ConfigError(f"{stored.source}: a quantized {name} is not implemented")
        with self._reading(stored, spans):
            part = self._plain(stored, dtype, *spans)
        order = self.manifest[name].row_order
        return part[_ordered(order, len(part))] if order else part

    def matrix(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor | Quantized:
        """Like `read`, but a quantized matrix stays as it is."""
        if self.manifest[name].repeats > 1:
            return self._repeated(name, dtype, *spans)
        return self._stored_matrix(name, dtype, *spans)

    def _repeated(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor:
        """A slice of a `TensorSpec.repeated` matrix. Those are small, so all of it is read."""
        spec = self.manifest[name]
        assert spec.split
        axis, stored = spec.split.axis, self._stored_matrix(name, torch.float32)
        whole = stored.expand() if isinstance(stored, Quantized) else stored
        blocks = whole.unflatten(axis, (spec.split.blocks // spec.repeats, -1))
        whole = blocks.repeat_interleave(spec.repeats, axis).flatten(axis, axis + 1)
        part = whole[tuple(slice(span.start, span.stop) for span in spans)]
        return self._place(part / spec.repeats if axis == INPUTS else part.clone(), dtype)

    def _stored_matrix(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor | Quantized:
        stored = self._tensors[name]
        if (how := stored.quantization) is None:
            return self.read(name, dtype, *spans)
        rows, inputs = _complete(stored, spans)
        if (group := group_within(stored, inputs)) is None:
            raise ConfigError(f"this many ranks would cut the quantized {name} inside a group")
        groups = covering(inputs, how.group)
        with self._reading(stored, spans):
            codes, scales, zeros = self._parts(stored, rows, inputs, groups)
        starts = range(inputs.start, inputs.stop, group)
        if len(starts) > len(groups):
            repeated = [start // how.group - groups.start for start in starts]
            scales, zeros = scales[:, repeated], None if zeros is None else zeros[:, repeated]
        matrix = Quantized(codes, scales, zeros, group)
        order = self.manifest[name].row_order
        return matrix[_ordered(order, len(rows))] if order else matrix

    @contextmanager
    def _reading(self, stored: StoredTensor, spans: tuple[range, ...]) -> Iterator[None]:
        """Announce the read of a slice, and note the checksum of all that is read for it."""
        self._on_read(stored)
        self._crc = 0
        yield
        self._reads.setdefault(stored, {})[spans] = self._crc

    def _plain(self, stored: StoredTensor, dtype: torch.dtype, *spans: range) -> Tensor:
        """A part of an unquantized tensor, with any adapter merged into it."""
        if self._invents(stored):
            return random_values.plain(stored, dtype, self._device, *_complete(stored, spans))
        if stored.update:
            rows, columns = _complete(stored, spans)
            return merged(stored, self._slice, rows, columns, dtype, self._device)
        return self._place(self._slice(stored, *spans), dtype)

    def _parts(
        self, stored: StoredTensor, rows: range, inputs: range, groups: range
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, scales and zeros, arranged as `Quantized` has them."""
        assert stored.quantization
        if self._invents(stored):
            return random_values.parts(stored, self._device, rows, inputs, groups)
        if original := stored.quantization.original:
            read = partial(self._plain, original, torch.float32)
            return *rounded_parts(stored, read, rows, inputs, groups, self._device), None
        codes, scales, zeros = read_parts(stored, self._slice, rows, inputs, groups)
        zeros = None if zeros is None else self._place(zeros, scales.dtype)
        return self._place(codes, codes.dtype), self._place(scales, scales.dtype), zeros

    def _invents(self, stored: StoredTensor) -> bool:
        """Whether the tensor gets random values and not a file's."""
        return stored.file is None or self._device.type == "meta"

    def _slice(self, stored: StoredTensor, *spans: range) -> Tensor:
        """A part of a tensor as its file has it: on the CPU, and in the stored type."""
        file = self._file(stored)
        if (first := stored.first_row) is None:
            values = file.read(stored.name, *spans)
        else:
            rows, *columns = spans or [range(stored.shape[0])]
            rows = range(first + rows.start, first + rows.stop)
            values = file.read_stacked(stored.name, rows, *columns)
        self._crc = zlib.crc32(values.data, self._crc)
        return torch.from_numpy(values).view(_TYPES[file.entries[stored.name].dtype])

    def _place(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """On the device, with row-major strides. It is copied only if it has to be."""
        return values.to(self._device, dtype).reshape(-1).view(values.shape)

    def _file(self, stored: StoredTensor) -> TensorFile:
        assert stored.file
        if stored.file not in self._files:
            path = stored.file
            if not os.path.exists(path):  # another host planned this, with its own hub cache
                with announced_if_slow(f"{socket.gethostname()} is downloading {stored.source}"):
                    path = fetch_planned(stored.source, path.name)
            self._files[stored.file] = TensorFile(path)
        file = self._files[stored.file]
        if self._drafts:
            file.check_lists(stored)
        else:
            file.check_holds(stored)
        return file


def check_files_unchanged(tensors: Iterable[StoredTensor]) -> None:
    """Raise a `CheckpointError` unless these tensors could be read again, with the same values."""
    for path, part in one_from_each_local_file(tensors):
        TensorFile(path).check_untouched(part)


def _ordered(order: tuple[int, ...], rows: int) -> Tensor:
    """The indices that put each run of rows in `order`. The slice must hold whole runs."""
    return torch.arange(rows).view(-1, len(order))[:, order].flatten()


def _complete(stored: StoredTensor, spans: tuple[range, ...]) -> tuple[range, ...]:
    """The spans, and the whole of every further dimension."""
    return *spans, *map(range, stored.shape[len(spans) :])

"""Reading slices of checked tensors."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from dist_specdec.checkpoint import random_values
from dist_specdec.checkpoint.cuts import group_within
from dist_specdec.checkpoint.files import Folder
from dist_specdec.checkpoint.quantized import Quantized
from dist_specdec.errors import ConfigError
from dist_specdec.spec.plan import Checkpoint, StoredTensor


class Weights:
    """One checkpoint's tensors. On the meta device no file is opened."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, on_read: Callable[[StoredTensor], None]
    ) -> None:
        self._tensors, self._device, self._on_read = checkpoint.tensors, device, on_read
        self._folders: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def read(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor:
        """The given spans of the leading dimensions. Only those parts of the file are touched."""
        stored = self._tensors[name]
        if stored.quantization:
            raise ConfigError(f"{stored.source}: a quantized {name} is not implemented")
        if self._invents(stored):
            part = random_values.plain(stored, dtype, self._device, *_complete(stored, spans))
        else:
            part = self._own(self._view(stored, *spans), dtype)
        self._on_read(stored)
        return part[_ordered(stored, len(part))] if stored.row_order else part

    def matrix(self, name: str, dtype: torch.dtype, *spans: range) -> Tensor | Quantized:
        """Like `read`, but a quantized matrix stays as it is."""
        stored = self._tensors[name]
        if (how := stored.quantization) is None:
            return self.read(name, dtype, *spans)
        rows, inputs = _complete(stored, spans)
        if (group := group_within(stored, inputs)) is None:
            raise ConfigError(f"this many ranks would cut the quantized {name} inside a group")
        groups = _covering(inputs, how.group)
        if self._invents(stored):
            codes, scales, zeros = random_values.parts(stored, self._device, rows, inputs, groups)
        else:
            codes, scales, zeros = self._parts(stored, rows, inputs, groups)
        starts = range(inputs.start, inputs.stop, group)
        if len(starts) > len(groups):
            repeated = [start // how.group - groups.start for start in starts]
            scales, zeros = scales[:, repeated], None if zeros is None else zeros[:, repeated]
        self._on_read(stored)
        matrix = Quantized(codes, scales, zeros, group)
        return matrix[_ordered(stored, len(rows))] if stored.row_order else matrix

    def _parts(
        self, stored: StoredTensor, rows: range, inputs: range, groups: range
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, scales and zeros, arranged as `Quantized` has them."""
        how, nibbles = stored.quantization, stored.dtype == "I4"
        assert how
        columns = _covering(inputs, 1 + nibbles)
        codes = self._view(stored, rows)
        codes = (codes.view(torch.uint8) if nibbles else codes)[:, columns.start : columns.stop]
        zeros = None
        if how.dialect == "executorch" and how.zeros:
            scales, zeros = (
                self._view(part, groups, rows).T if nibbles else self._view(part, rows, groups)
                for part in (how.scales, how.zeros)
            )
            zeros = zeros if nibbles or zeros.any() else None
        else:
            outputs = torch.arange(rows.start, rows.stop)
            grid = self._view(how.scales).view(-(-stored.shape[0] // how.tile), -1)
            scales = grid[outputs // how.tile, groups.start : groups.stop]
            if how.zeros:  # eight outputs to a word
                words = self._view(how.zeros)[outputs // 8, groups.start : groups.stop]
                zeros = words >> (4 * (outputs % 8))[:, None].int() & 15
        zeros = None if zeros is None else self._own(zeros, scales.dtype)
        return self._own(codes, codes.dtype), self._own(scales, scales.dtype), zeros

    def _invents(self, stored: StoredTensor) -> bool:
        return stored.file is None or self._device.type == "meta"

    def _view(self, stored: StoredTensor, *spans: range) -> Tensor:
        """Of a mapping per tensor: one that stayed open would keep every page it had read."""
        with safe_open(self._file(stored), framework="pt") as opened:
            index = tuple(slice(span.start, span.stop) for span in spans)
            view: Tensor = opened.get_slice(stored.name)[index or ...]
        return view

    def _own(self, view: Tensor, dtype: torch.dtype) -> Tensor:
        return view.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _file(self, stored: StoredTensor) -> Path:
        assert stored.file
        if stored.file.exists():
            return stored.file
        if stored.source not in self._folders:  # another host planned this, with its own hub cache
            self._folders[stored.source] = Folder(stored.source, pickles=True).weights_path
        return self._folders[stored.source] / stored.file.name


def _ordered(stored: StoredTensor, rows: int) -> Tensor:
    """For a slice that is cut between runs of `row_order`, as heads are."""
    return torch.arange(rows).view(-1, len(stored.row_order))[:, stored.row_order].flatten()


def _complete(stored: StoredTensor, spans: tuple[range, ...]) -> tuple[range, ...]:
    return *spans, *map(range, stored.shape[len(spans) :])


def _covering(span: range, size: int) -> range:
    """The runs of `size` items that `span` touches."""
    return range(span.start // size, -(-span.stop // size))

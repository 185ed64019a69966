"""Reading slices of checked tensors."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from dist_specdec.checkpoint.files import Folder
from dist_specdec.spec.plan import Checkpoint, StoredTensor


class Weights:
    """One checkpoint's tensors. On the meta device no file is opened."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, on_read: Callable[[StoredTensor], None]
    ) -> None:
        self._tensors, self._device, self._on_read = checkpoint.tensors, device, on_read
        self._folders: dict[str, Path] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def read(self, name: str, dtype: torch.dtype, *spans: range) -> torch.Tensor:
        """The given spans of the leading dimensions. Only those parts of the file are touched."""
        stored = self._tensors[name]
        index = tuple(slice(span.start, span.stop) for span in spans)
        if self._device.type == "meta":
            part = torch.empty(stored.shape, dtype=dtype, device="meta")[index]
        else:
            # A mapping per tensor: one that stayed open would keep every page it had read.
            with safe_open(self._file(stored), framework="pt") as opened:
                view = opened.get_slice(stored.name)[index or slice(None)]
                part = view.to(self._device, dtype, copy=True).contiguous()
        self._on_read(stored)
        return part

    def _file(self, stored: StoredTensor) -> Path:
        if stored.file.exists():
            return stored.file
        if stored.source not in self._folders:  # another host planned this, with its own hub cache
            folder = Folder(stored.source)
            folder.tensors()
            self._folders[stored.source] = folder.path
        return self._folders[stored.source] / stored.file.name

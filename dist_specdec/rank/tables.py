"""Bringing a round's tables from the host to the device, all in one copy.

Tables are int32 tensors and `Batch`es, nested in tuples. Numbers, flags and None may stand among
them. Anything else is left on the host as it is, and a recorded round must not depend on it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dist_specdec.kernels.batch import Batch

TablesT = TypeVar("TablesT")

_ALIGNMENT = 4  # words: 16 bytes, which Triton compiles for


def flatten(tables: Any) -> tuple[Hashable, list[Tensor]]:
    """The size of some tables, which is the key of their recording, and their tensors."""
    size: list[Hashable] = []
    tensors: list[Tensor] = []

    def visit(part: Any) -> None:
        if isinstance(part, tuple):
            size.append(len(part))
            for each in part:
                visit(each)
        elif isinstance(part, Batch):
            tensors.append(part.data)
            size.append((part.data.shape, part.capacity))
        elif isinstance(part, Tensor):
            tensors.append(part)
            size.append(part.shape)
        elif part is None or isinstance(part, int):
            size.append(part)

    visit(tables)
    return tuple(size), tensors


def batches_in(tables: Any) -> Iterator[Batch]:
    """Every `Batch` among some tables."""
    if isinstance(tables, Batch):
        yield tables
    elif isinstance(tables, tuple):
        for part in tables:
            yield from batches_in(part)


def _mapped(part: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same tables with each tensor changed, in the order of `flatten`."""
    if isinstance(part, tuple):
        parts = [_mapped(each, change) for each in part]
        return type(part)(*parts) if hasattr(part, "_fields") else tuple(parts)
    if isinstance(part, Batch):
        return Batch(change(part.data), part.capacity)
    return change(part) if isinstance(part, Tensor) else part


class DeviceTables(Generic[TablesT]):
    """Room on the device for tables of one size. `tables` has their form, as views of it."""

    def __init__(self, like: TablesT, device: torch.device) -> None:
        _, tensors = flatten(like)
        lengths = (-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *starts, total = accumulate(lengths, initial=0)
        self._device = torch.empty(total, dtype=torch.int32, device=device)
        self._host = self._device
        if device.type != "cpu":
            self._host = torch.empty(total, dtype=torch.int32, pin_memory=device.type == "cuda")

        def views(room: Tensor) -> list[Tensor]:
            pairs = zip(starts, tensors, strict=True)
            return [room[at : at + tensor.numel()].view(tensor.shape) for at, tensor in pairs]

        self._staged = views(self._host)
        on_device = iter(views(self._device))
        self.tables: TablesT = _mapped(like, lambda _: next(on_device))

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """Upload new values, from `flatten`. The device must be done with the last ones."""
        for staged, tensor in zip(self._staged, tensors, strict=True):
            staged.copy_(tensor)
        if self._host is not self._device:
            self._device.copy_(self._host, non_blocking=True)


def uploaded(tables: TablesT, device: torch.device) -> TablesT:
    """The tables on the device, for one use."""
    if device.type == "cpu":
        return tables
    room = DeviceTables(tables, device)
    room.fill(flatten(tables)[1])
    return room.tables

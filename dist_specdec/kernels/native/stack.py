"""`Stack` over experts.c. Arguments come in the order of its structs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.config.summation import PartialSums
from dist_specdec.kernels.experts import Stack
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.native.packing import Packed, Packer
from dist_specdec.kernels.native.quantized import PackedCodes
from dist_specdec.kernels.native.summation import product_order
from dist_specdec.kernels.quantized import Quantized

_WORD = 4  # bytes. Every packed array is a whole number of words


class NativePairs(NamedTuple):
    """A rank's pairs: the fields of pairs.h's `Pairs`, which only C reads."""

    pairs: Tensor  # [rows x chosen, 2]
    runs: Tensor  # [most runs, 3]
    run_count: Tensor


class _Slot(NamedTuple):
    """A packed matrix of any storage. Its C struct has the arrays, and then the numbers."""

    arrays: Sequence[Tensor | None]  # the first has the weights, and is by far the largest
    numbers: Sequence[int]  # the first two are the inputs and the outputs


class NativeStack(Stack):
    """Matrices that are packed one by one, and a table of their addresses for C to follow.

    Plain ones may differ in size and format, since each is compressed as well as it can be.
    """

    def __init__(
        self,
        kernels: Kernels,
        call: Caller,
        packer: Packer,
        pack: Callable[[Tensor | Quantized], Packed | PackedCodes],
        slots: int,
        like: Tensor | Quantized,
        leaves: PartialSums | None,
    ) -> None:
        self._kernels = kernels
        self._call = call
        self._packer = packer
        self._pack = pack
        self._outputs, self._inputs = like.shape
        self._order = product_order(leaves, self._inputs)
        # A pass may be recorded while every slot is empty, so one output shows the storage.
        sample = pack(like[:1])
        self._coded = isinstance(sample, PackedCodes)
        self._staged_width = (
            sample.staged_width if isinstance(sample, PackedCodes) else packer.staged_width(sample)
        )
        self._matrix_bytes = like.nbytes  # roughly
        self._array_count = len(sample.tensors)
        self._table = np.zeros((slots, self._array_count + len(sample.numbers)), np.uint64)
        self._slots: dict[int, _Slot] = {}  # these keep the table's addresses alive
        self._rooms: dict[int, Tensor] = {}  # by slot, the bytes that it has for its weights

    def put(self, slot: int, weight: Tensor | Quantized) -> None:
        matrix = self._pack(weight)
        self._kernels.weight_bytes += matrix.nbytes
        self._rooms[slot] = matrix.tensors[0]
        self._fill(slot, _Slot(matrix.tensors, matrix.numbers))

    def export(self, slot: int) -> Tensor:
        """The arrays' lengths in words, the numbers, and then the arrays."""
        arrays, numbers = self._slots[slot]
        lengths = [0 if array is None else array.nbytes // _WORD for array in arrays]
        words = [array.view(torch.int32) for array in arrays if array is not None and len(array)]
        return torch.cat([torch.tensor([*lengths, *numbers], dtype=torch.int32), *words])

    def adopt(self, slot: int, words: Tensor) -> None:
        start = self._table.shape[1]
        header = words[:start].tolist()
        lengths, numbers = header[: self._array_count], header[self._array_count :]
        weights, *others = words[start:].split(lengths)
        # The arena takes nothing back, so a slot keeps its room unless that is too small.
        if slot not in self._rooms or self._rooms[slot].nbytes < weights.nbytes:
            self._rooms[slot] = self._packer.allocate(weights.nbytes)
        room = self._rooms[slot][: weights.nbytes].view(torch.int32)
        small = [array.clone() if len(array) else None for array in others]
        self._fill(slot, _Slot([room.copy_(weights), *small], numbers))

    def multiply(self, x: Tensor, pairs: NativePairs) -> Tensor:
        y = self._call.empty(len(pairs.pairs), self._outputs)
        self._product("multiply_pairs", y, x, pairs, x_by_pair=False)
        return y

    def accumulate(self, sums: Tensor, features: Tensor, pairs: NativePairs) -> None:
        self._product("accumulate_pairs", sums, features, pairs, x_by_pair=True)

    def _fill(self, slot: int, matrix: _Slot) -> None:
        assert list(matrix.numbers[:2]) == [self._inputs, self._outputs]
        addresses = [0 if array is None else array.data_ptr() for array in matrix.arrays]
        self._table[slot] = *addresses, *matrix.numbers
        self._slots[slot] = matrix

    def _product(
        self, kernel: str, y: Tensor, x: Tensor, pairs: NativePairs, x_by_pair: bool
    ) -> None:
        """Two calls: one stages each pair's row of `x`, and `kernel` multiplies.

        They are cut into parts as if the rank had all pairs, spread over as many slots as can be.
        """
        call, count = self._call, len(pairs.pairs)
        staged = call.empty(count, self._staged_width)
        matrices = self._table, self._table.shape[1], self._coded, self._inputs, self._outputs
        arguments = *pairs, *matrices, staged, self._staged_width, *self._order, x, x_by_pair, y
        read = max(1, min(count, len(self._table)))
        call("stage_pairs", *arguments, parts=call.light_parts(staged))
        call(kernel, *arguments, parts=call.product_parts(read * self._matrix_bytes, count // read))

"""Linear layers under tensor parallelism."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from dist_specdec.kernels.interface import Unsummed
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.layers.shard import Shard


class Linear:
    """A linear layer that takes all inputs: `[rows, inputs]` to `[rows, this rank's outputs]`.

    It is column-parallel or replicated, as the manifest says. Several modules give their outputs
    side by side, from one fused matrix where they are stored alike.
    """

    def __init__(self, shard: Shard, *modules: str, section: int = 0) -> None:
        """`section` picks one part of a matrix whose `Split` has several."""
        self._kernels = shard.kernels

        def pack() -> list[Any]:
            matrices = (shard.matrix(module, section) for module in modules)
            fused = (fuse(list(alike)) for _, alike in groupby(matrices, _storage))
            return [shard.kernels.pack(matrix, shard.quantize) for matrix in fused]

        self._weights = shard.once(modules, ("fused", section, shard.quantize), pack)
        self._bias = _bias(shard, modules)

    def __call__(self, x: Tensor) -> Tensor:
        parts = [self._kernels.linear(x, weight) for weight in self._weights]
        y = parts[0] if len(parts) == 1 else self._kernels.concat(parts)
        return y if self._bias is None else self._kernels.add(y, self._bias)

    def unsummed(self, x: Tensor) -> Unsummed:
        """The same, for a fused kernel to read."""
        if len(self._weights) > 1 or self._bias is not None:
            return self(x)
        return self._kernels.unsummed_linear(x, self._weights[0])


class RowParallelLinear:
    """A linear layer split by input: `[rows, this rank's inputs]` to the whole `[rows, outputs]`.

    Each rank multiplies its slice, and an all-reduce adds up the results. Where the shard and the
    matrix allow it, the two follow the order in `config/summation.py`.
    """

    def __init__(self, shard: Shard, module: str) -> None:
        self._kernels = shard.kernels
        self._group = shard.group
        self._outputs = shard.spec(module).shape[0]
        [(_, inputs)] = shard.slices(f"{module}.weight")
        self.inputs = slice(inputs.start, inputs.stop)  # this rank's, among all of them
        sums, self._reduction = shard.summation(module)
        self._weight = None
        if inputs:
            self._weight = shard.once(
                [module],
                ("single", shard.quantize, sums),
                lambda: shard.kernels.pack(shard.matrix(module), shard.quantize, sums),
            )
        self._bias = _bias(shard, [module])

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.summed(self.unsummed(x))

    def unsummed(self, x: Tensor) -> Unsummed:
        """The same, for a fused kernel to read."""
        kernels = self._kernels
        if self._weight is None:
            y = kernels.all_reduce(
                x.new_empty(0, len(x), self._outputs), self._group, self._reduction
            )
        else:
            y = kernels.row_parallel(x, self._weight, self._group, self._reduction)
        return self._with_bias(y)

    def of_all_groups(self, x: Tensor, places: Tensor) -> Unsummed:
        """The same, where each attention group has other rows: `places` finds this one's in `x`."""
        kernels = self._kernels
        parts = kernels.partition.gather(kernels.partial_sums(x, self._weight), places)
        return self._with_bias(kernels.all_reduce(parts, self._group, self._reduction))

    def _with_bias(self, y: Unsummed) -> Unsummed:
        return y if self._bias is None else self._kernels.add(self._kernels.summed(y), self._bias)


def _bias(shard: Shard, modules: Sequence[str]) -> Tensor | None:
    """The modules' biases, end to end. They all have one, or none has."""
    if not any(f"{module}.bias" in shard.weights for module in modules):
        return None
    return torch.cat([shard.tensor(f"{module}.bias") for module in modules])


def _storage(matrix: Tensor | Quantized) -> object:
    """What matrices must have in common in order to be fused."""
    if isinstance(matrix, Tensor):
        return matrix.dtype
    return matrix.codes.dtype, matrix.scales.dtype, matrix.zeros is None, matrix.group


def fuse(alike: list[Any]) -> Tensor | Quantized:
    """One matrix with the outputs of all."""
    if isinstance(alike[0], Tensor):
        return torch.cat(alike)
    codes, scales = torch.cat([m.codes for m in alike]), torch.cat([m.scales for m in alike])
    zeros = None if alike[0].zeros is None else torch.cat([m.zeros for m in alike])
    return Quantized(codes, scales, zeros, alike[0].group)

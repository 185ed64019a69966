"""Column- and row-parallel linears, and the MLPs that pair them."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.layers.shard import Shard


class ColumnParallel:
    """This rank's outputs of one or more matrices, fused where they are stored alike."""

    def __init__(self, shard: Shard, outputs: dict[str, range]) -> None:
        self._kernels = shard.kernels

        def pack() -> list[Any]:
            matrices = (shard.matrix(module, span) for module, span in outputs.items())
            fused = (_fuse(list(alike)) for _, alike in groupby(matrices, _storage))
            return [shard.kernels.pack(each, shard.quantize) for each in fused]

        self._weights = shard.once(outputs, ("columns", *outputs.values(), shard.quantize), pack)
        self._bias = _bias(shard, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        parts = [self._kernels.linear(x, weight) for weight in self._weights]
        y = parts[0] if len(parts) == 1 else self._kernels.concat(parts)
        return y if self._bias is None else self._kernels.add(y, self._bias)


def _bias(shard: Shard, outputs: dict[str, range]) -> Tensor | None:
    """Fused matrices all have one, or none has."""
    if not any(f"{module}.bias" in shard.weights for module in outputs):
        return None
    read = shard.weights.read
    return torch.cat([read(f"{name}.bias", torch.float32, span) for name, span in outputs.items()])


def _storage(matrix: Tensor | Quantized) -> object:
    if isinstance(matrix, Tensor):
        return matrix.dtype
    return matrix.codes.dtype, matrix.scales.dtype, matrix.zeros is None, matrix.group


def _fuse(alike: list[Any]) -> Tensor | Quantized:
    if isinstance(alike[0], Tensor):
        return torch.cat(alike)
    codes, scales = torch.cat([m.codes for m in alike]), torch.cat([m.scales for m in alike])
    zeros = None if alike[0].zeros is None else torch.cat([m.zeros for m in alike])
    return Quantized(codes, scales, zeros, alike[0].group)


class RowParallel:
    """Takes this rank's part of the inputs and gives every rank the whole sum."""

    def __init__(self, shard: Shard, module: str, inputs: range) -> None:
        self._kernels, self._group = shard.kernels, shard.group
        outputs = range(shard.weights.stored(f"{module}.weight").shape[0])
        self._weight = shard.once(
            [module],
            ("rows", inputs, shard.quantize),
            lambda: shard.kernels.pack(shard.matrix(module, outputs, inputs), shard.quantize),
        )
        self._bias = _bias(shard, {module: outputs})

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernels.all_reduce(self._kernels.linear(x, self._weight), self._group)
        return y if self._bias is None else self._kernels.add(y, self._bias)

    def part(self, x: Tensor) -> Tensor:
        """This rank's term of the sum, without the bias, for a caller that reduces it later."""
        return self._kernels.linear(x, self._weight)


class GatedMlp:
    def __init__(self, shard: Shard, module: str, shape: ModelShape, width: int = 0) -> None:
        self._kernels, self._activation = shard.kernels, shape.activation
        mine = shard.share(width or shape.intermediate)
        self._gate_up = ColumnParallel(
            shard, {f"{module}.gate_proj": mine, f"{module}.up_proj": mine}
        )
        self._down = RowParallel(shard, f"{module}.down_proj", mine)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated(self._gate_up(x), self._activation))

    def part(self, x: Tensor) -> Tensor:
        return self._down.part(self._kernels.gated(self._gate_up(x), self._activation))


class SquaredReluMlp:
    """It uses torch's own operations, so a pass through it cannot be replayed."""

    def __init__(self, shard: Shard, module: str, shape: ModelShape, width: int = 0) -> None:
        mine = shard.share(width or shape.intermediate)
        self._up = ColumnParallel(shard, {f"{module}.up_proj": mine})
        self._down = RowParallel(shard, f"{module}.down_proj", mine)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x).relu().square())

    def part(self, x: Tensor) -> Tensor:
        return self._down.part(self._up(x).relu().square())


class ReluMlp(SquaredReluMlp):
    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x).relu())

    def part(self, x: Tensor) -> Tensor:
        return self._down.part(self._up(x).relu())

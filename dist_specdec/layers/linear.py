"""Column- and row-parallel linears, and the MLP that pairs them."""

import torch
from torch import Tensor

from dist_specdec.layers.shard import Shard
from dist_specdec.spec.shapes import ModelShape


class ColumnParallel:
    """This rank's outputs of one or more matrices, fused into one product."""

    def __init__(self, shard: Shard, outputs: dict[str, range]) -> None:
        self._kernels = shard.kernels
        fused = torch.cat([shard.matrix(module, span) for module, span in outputs.items()])
        self._weight = shard.kernels.pack(fused, shard.quantize)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._weight)


class RowParallel:
    """Takes this rank's part of the inputs and gives every rank the whole sum."""

    def __init__(self, shard: Shard, module: str, inputs: range) -> None:
        self._kernels, self._group = shard.kernels, shard.group
        outputs = range(shard.weights.shape(f"{module}.weight")[0])
        self._weight = shard.kernels.pack(shard.matrix(module, outputs, inputs), shard.quantize)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.all_reduce(self._kernels.linear(x, self._weight), self._group)


class GatedMlp:
    def __init__(self, shard: Shard, module: str, shape: ModelShape) -> None:
        self._kernels, self._activation = shard.kernels, shape.activation
        mine = shard.share(shape.intermediate)
        self._gate_up = ColumnParallel(
            shard, {f"{module}.gate_proj": mine, f"{module}.up_proj": mine}
        )
        self._down = RowParallel(shard, f"{module}.down_proj", mine)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated(self._gate_up(x), self._activation))

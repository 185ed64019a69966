"""What a layer needs in order to load and run its part."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_specdec.checkpoint.quantized import Quantized
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.kernels.interface import Kernels, Pass
from dist_specdec.parallel.group import Group
from dist_specdec.spec.sharding import share


@dataclass(frozen=True)
class Shard:
    kernels: Kernels
    group: Group
    weights: Weights
    replayable: Callable[[Pass], Pass]  # a faster form of a pass: see `Kernels.replayable`
    quantize: bool = False

    def share(self, total: int) -> range:
        return share(total, self.group.rank, self.group.size)

    def matrix(self, module: str, *spans: range) -> Tensor | Quantized:
        return self.weights.matrix(f"{module}.weight", self.kernels.dtype, *spans)

    def vector(self, module: str) -> Tensor:
        return self.weights.read(f"{module}.weight", torch.float32)

    def scalar(self, name: str) -> float:
        value = self.weights.read(name, torch.float32)
        return 1.0 if value.is_meta else value.item()

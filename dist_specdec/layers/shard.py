"""What a layer needs in order to load and run its part."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.sharding import share
from dist_specdec.kernels.interface import Kernels, Pass
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group


@dataclass(frozen=True)
class Shard:
    kernels: Kernels
    group: Group
    weights: Weights
    replayable: Callable[[Pass], Pass]  # a faster form of a pass: see `Kernels.replayable`
    quantize: bool = False
    packed: dict[Hashable, Any] = field(default_factory=dict)  # shared by a rank's shards

    def once(self, modules: Iterable[str], how: Hashable, pack: Callable[[], Any]) -> Any:
        """Models that take the same slices of the same tensors share one copy."""
        stored = tuple(self.weights.stored(f"{module}.weight") for module in modules)
        key = self.kernels.name, stored, how
        if key not in self.packed:
            self.packed[key] = pack()
            # Else the next matrix is carved from this one's temporaries, and strands their rest.
            torch.cuda.empty_cache()
        return self.packed[key]

    def share(self, total: int) -> range:
        return share(total, self.group.rank, self.group.size)

    def matrix(self, module: str, *spans: range) -> Tensor | Quantized:
        return self.weights.matrix(f"{module}.weight", self.kernels.dtype, *spans)

    def vector(self, module: str) -> Tensor:
        return self.weights.read(f"{module}.weight", torch.float32)

    def scalar(self, name: str) -> float:
        value = self.weights.read(name, torch.float32)
        return 1.0 if value.is_meta else value.item()

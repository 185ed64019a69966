"""RMSNorm and LayerNorm. Every rank holds the whole weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.layers.shard import Shard


class RmsNorm:
    def __init__(self, shard: Shard, module: str, eps: float) -> None:
        self._kernels, self._weight, self._eps = shard.kernels, shard.vector(module), eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class LayerNorm:
    """In torch, and in fp64 to stay row-invariant. A pass through it cannot be replayed."""

    def __init__(self, shard: Shard, module: str, eps: float) -> None:
        self._weight, self._eps = shard.vector(module).double(), eps
        self._bias = shard.weights.read(f"{module}.bias", torch.float64)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.double(), x.shape[1:], self._weight, self._bias, self._eps).float()

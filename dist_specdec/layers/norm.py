"""RMSNorm and LayerNorm. Every rank holds the whole weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.kernels.interface import Norm
from dist_specdec.layers.shard import Shard


class RmsNorm:
    """Root-mean-square normalisation of each row of `[rows, width]`, times a weight."""

    def __init__(self, shard: Shard, module: str, eps: float) -> None:
        self._kernels = shard.kernels
        self.parameters = Norm(shard.tensor(f"{module}.weight"), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, *self.parameters)


class LayerNorm:
    """Layer normalisation of `[rows, width]`, in fp64 so that a row's bits are its own."""

    def __init__(self, shard: Shard, module: str, eps: float) -> None:
        shard.forbid_replay()
        self._weight = shard.tensor(f"{module}.weight").double()
        self._bias = shard.tensor(f"{module}.bias", torch.float64)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.double(), x.shape[1:], self._weight, self._bias, self._eps).float()

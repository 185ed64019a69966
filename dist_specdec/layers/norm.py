"""RMSNorm. Every rank holds the whole weight."""

from torch import Tensor

from dist_specdec.layers.shard import Shard


class RmsNorm:
    def __init__(self, shard: Shard, module: str, eps: float) -> None:
        self._kernels, self._weight, self._eps = shard.kernels, shard.vector(module), eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

"""Feed-forward blocks. Each rank computes some of the intermediate features."""

from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


class Mlp:
    """`[rows, hidden]` to `[rows, hidden]`. A subclass supplies the activation function."""

    def __init__(self, shard: Shard, module: str, inward: tuple[str, ...]) -> None:
        self._in = Linear(shard, *(f"{module}.{name}" for name in inward))
        self._down = RowParallelLinear(shard, f"{module}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self.activate(self._in(x)))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the result, for a caller that reduces it later."""
        return self._down.partial(self.activate(self._in(x)))

    def activate(self, projected: Tensor) -> Tensor:
        raise NotImplementedError


class GatedMlp(Mlp):
    """down(activation(gate(x)) x up(x)): SwiGLU or GeGLU."""

    def __init__(self, shard: Shard, module: str, activation: Activation) -> None:
        super().__init__(shard, module, ("gate_proj", "up_proj"))
        self._kernels = shard.kernels
        self._activation = activation

    def activate(self, projected: Tensor) -> Tensor:
        return self._kernels.gated(projected, self._activation)


class ReluMlp(Mlp):
    """down(relu(up(x))), with the ReLU squared if asked."""

    def __init__(self, shard: Shard, module: str, squared: bool) -> None:
        super().__init__(shard, module, ("up_proj",))
        shard.forbid_replay()
        self._squared = squared

    def activate(self, projected: Tensor) -> Tensor:
        return projected.relu().square() if self._squared else projected.relu()

"""Feed-forward blocks. Each rank computes some of the intermediate features."""

from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.kernels.interface import Unsummed
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


class Mlp:
    """`[rows, hidden]` to `[rows, hidden]`. A subclass supplies the activation function."""

    def __init__(self, shard: Shard, module: str, inward: tuple[str, ...]) -> None:
        self._kernels = shard.kernels
        modules = [f"{module}.{name}" for name in inward]
        [(features,)] = shard.slices(f"{modules[0]}.weight")  # may be none, in a very narrow MLP
        self._in = Linear(shard, *modules) if features else None
        self._down = RowParallelLinear(shard, f"{module}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._features(x))

    def unsummed(self, x: Tensor) -> Unsummed:
        """The same, for adding to a `Residual`."""
        return self._down.unsummed(self._features(x))

    def _features(self, x: Tensor) -> Tensor:
        return self.activate(self._in.unsummed(x)) if self._in else x[:, :0]

    def activate(self, projected: Unsummed) -> Tensor:
        """The operand of the down projection."""
        raise NotImplementedError


class GatedMlp(Mlp):
    """down(activation(gate(x)) x up(x)): SwiGLU or GeGLU."""

    def __init__(self, shard: Shard, module: str, activation: Activation) -> None:
        super().__init__(shard, module, ("gate_proj", "up_proj"))
        self._activation = activation

    def activate(self, projected: Unsummed) -> Tensor:
        return self._kernels.sum_and_gate(projected, self._activation)


class ReluMlp(Mlp):
    """down(relu(up(x))), with the ReLU squared if asked."""

    def __init__(self, shard: Shard, module: str, squared: bool) -> None:
        super().__init__(shard, module, ("up_proj",))
        self._squared = squared

    def activate(self, projected: Unsummed) -> Tensor:
        return self._kernels.relu(self._kernels.summed(projected), self._squared)

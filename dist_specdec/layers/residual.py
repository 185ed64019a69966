"""The residual stream, which every block of a layer reads through a norm and then adds to."""

from torch import Tensor

from dist_specdec.kernels.interface import Kernels, Unsummed, Update
from dist_specdec.layers.norm import RmsNorm


class Residual:
    """The residual stream at one point of a model: `[rows, hidden]`.

    The last addition waits until the stream is first read. So one kernel can add a block's output
    and apply the next block's norm, even where that norm belongs to the next layer.
    """

    def __init__(self, kernels: Kernels, x: Tensor, update: Update | None = None) -> None:
        self._kernels = kernels
        self._x = x
        self._update = update  # not yet in `_x`

    def plus(self, output: Unsummed, norm: RmsNorm | None = None, scale: float = 1.0) -> "Residual":
        """The stream after a block: (this + norm(output)) x scale."""
        update = Update(output, norm.parameters if norm else None, scale)
        return Residual(self._kernels, self.value(), update)

    def value(self) -> Tensor:
        """The stream itself."""
        if self._update:
            self._x = self._kernels.add_update(self._x, self._update)
            self._update = None
        return self._x

    def normed(self, norm: RmsNorm) -> Tensor:
        """norm(this), in fp32."""
        return self._read(norm, rounded=False)

    def operand(self, norm: RmsNorm) -> Tensor:
        """norm(this), for a block that hands it to linear layers and to nothing else."""
        return self._read(norm, rounded=True)

    def _read(self, norm: RmsNorm, rounded: bool) -> Tensor:
        self._x, normed = self._kernels.add_and_norm(
            self._x, self._update, norm.parameters, rounded
        )
        self._update = None
        return normed

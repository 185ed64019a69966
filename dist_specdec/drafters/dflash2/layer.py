"""DFlash 2's layer, in which short convolutions pass each row of a block on to the next ones."""

from collections.abc import Callable

from torch import Tensor

from dist_specdec.drafters.dflash.layer import BlockLayer
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Unsummed
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard


class _Convolutions:
    """A convolution before a sublayer and one after it. Its input adjusts the weights of both."""

    def __init__(self, shard: Shard, module: str) -> None:
        self._kernels = shard.kernels
        self._before, self._after = shard.tensor(f"{module}.base_kernel")
        self._changes = Linear(shard, f"{module}.kernel_projection")

    def around(self, sublayer: Callable[[Tensor], Unsummed], x: Tensor, batch: Batch) -> Tensor:
        convolve = self._kernels.blocks.convolve
        changes_before, changes_after = self._changes(x).chunk(2, 1)
        output = self._kernels.summed(sublayer(convolve(x, self._before, changes_before, batch)))
        return convolve(output, self._after, changes_after, batch)


class ConvolvingLayer(BlockLayer):
    """Qwen3's layer, with convolutions around attention and the MLP. Context rows skip them."""

    def __init__(self, setup: DrafterSetup, index: int) -> None:
        super().__init__(setup, index)
        self._attention_convolutions = _Convolutions(setup.shard, f"layers.{index}.attention_conv")
        self._mlp_convolutions = _Convolutions(setup.shard, f"layers.{index}.mlp_conv")

    def __call__(self, x: Residual, rotation: Tensor, batch: Batch) -> Residual:
        def attend(convolved: Tensor) -> Unsummed:
            return self.attend(convolved, rotation, batch)

        x = x.plus(self._attention_convolutions.around(attend, x.normed(self.input_norm), batch))
        normed = x.normed(self.post_attention_norm)
        return x.plus(self._mlp_convolutions.around(self.mlp.unsummed, normed, batch))

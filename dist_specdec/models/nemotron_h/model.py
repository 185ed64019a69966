"""Nemotron-H, each of whose layers is one norm and one mixer: attention, Mamba-2 or an MLP."""

from collections.abc import Callable

from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.experts import Experts
from dist_specdec.layers.mamba import Mamba
from dist_specdec.layers.mlp import ReluMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder, Layer


class NemotronHLayer(Layer):
    """An RMSNorm and one mixer, added to the residual."""

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        super().__init__(shard, shape, index)
        self._mix = _mixer(shard, shape, index)
        self._norm = RmsNorm(shard, f"layers.{index}.norm", shape.eps)

    def advance(self, x: Residual, rotation: Tensor, kv: PagedKv, batch: Batch) -> Residual:
        return x.plus(self._mix(x.normed(self._norm), rotation, kv, batch))


def _mixer(
    shard: Shard, shape: ModelShape, index: int
) -> Callable[[Tensor, Tensor, PagedKv, Batch], Tensor]:
    name = f"layers.{index}"
    if shape.attends(index):
        return Attention(shard, f"{name}.self_attn", shape.layers[index], shape.eps)
    if recurrent := shape.mamba_at(index):
        mamba = Mamba(shard, f"{name}.mamba", recurrent, shape.eps)
        return lambda x, rotation, kv, batch: mamba(x, kv, batch)
    if routed := shape.experts_at(index):
        experts = Experts(shard, f"{name}.mlp", shape, routed)
        return lambda x, rotation, kv, batch: experts(x, batch)
    mlp = ReluMlp(shard, f"{name}.mlp", squared=True)
    return lambda x, rotation, kv, batch: mlp(x)


class NemotronH(Decoder):
    """A stack of `NemotronHLayer`s."""

    layer = NemotronHLayer

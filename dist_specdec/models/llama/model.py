"""Llama, and every family that differs from it only in what its shape says."""

from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.experts import Experts
from dist_specdec.layers.latent_attention import LatentAttention
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder


class LlamaLayer:
    """Attention and then an MLP, each after an RMSNorm and added to the residual.

    The shape says whether the attention is latent, and whether the MLP is a mixture of experts.
    """

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        name = f"layers.{index}"
        self._add = shard.kernels.add
        self.input_norm = RmsNorm(shard, f"{name}.input_layernorm", shape.eps)
        self.attention = (
            LatentAttention(shard, f"{name}.self_attn", layer)
            if (layer := shape.layers[index]).latent
            else Attention(shard, f"{name}.self_attn", layer, shape.eps)
        )
        self._mlp_norm = RmsNorm(shard, f"{name}.post_attention_layernorm", shape.eps)
        self._mlp = (
            Experts(shard, f"{name}.mlp", shape, experts)
            if (experts := shape.experts_at(index))
            else GatedMlp(shard, f"{name}.mlp", shape.activation)
        )

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self.finish(x, self.attention(self.input_norm(x), rotation, kv, batch))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer, after its attention."""
        x = self._add(residual, attended)
        return self._add(x, self._mlp(self._mlp_norm(x)))


class Llama(Decoder):
    """A stack of `LlamaLayer`s."""

    layer = LlamaLayer

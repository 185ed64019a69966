"""Llama, and every family that differs from it only in what its shape says."""

from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv, Unsummed
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.experts import Experts
from dist_specdec.layers.latent_attention import LatentAttention
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder, Layer


class LlamaLayer(Layer):
    """Attention and then an MLP, each after an RMSNorm and added to the residual.

    The shape says whether the attention is latent, and whether the MLP is a mixture of experts.
    """

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        super().__init__(shard, shape, index)
        name = f"layers.{index}"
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

    def advance(self, x: Residual, rotation: Tensor, kv: PagedKv, batch: Batch) -> Residual:
        attended = self.attention.unsummed(x.operand(self.input_norm), rotation, kv, batch)
        return self._feed_forward(x.plus(attended), batch)

    def _feed_forward(self, x: Residual, batch: Batch) -> Residual:
        if isinstance(self._mlp, Experts):  # whose router reads fp32
            return x.plus(self._mlp(x.normed(self._mlp_norm), batch))
        return x.plus(self._mlp.unsummed(x.operand(self._mlp_norm)))

    def finish(self, residual: Tensor, attended: Unsummed, batch: Batch) -> Tensor:
        """The rest of the layer, from the residual and the attention's output, as a tensor."""
        return self._feed_forward(Residual(self._kernels, residual).plus(attended), batch).value()


class Llama(Decoder):
    """A stack of `LlamaLayer`s."""

    layer = LlamaLayer

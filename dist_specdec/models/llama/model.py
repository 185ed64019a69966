"""Llama, and every family that differs from it only in what its shape says."""

from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.experts import Experts
from dist_specdec.layers.latent_attention import LatentAttention
from dist_specdec.layers.linear import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder


class LlamaLayer:
    def __init__(self, shard: Shard, shape: ModelShape, index: int, name: str = "") -> None:
        """Layer `index` of the shape, whose tensors lie under `name`, or else `layers.{index}`."""
        name, self._add = name or f"layers.{index}", shard.kernels.add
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
            else GatedMlp(shard, f"{name}.mlp", shape)
        )

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        return self.finish(x, self.attention(self.input_norm(x), rotation, kv, batch))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        x = self._add(residual, attended)
        return self._add(x, self._mlp(self._mlp_norm(x)))


class Llama(Decoder):
    layer = LlamaLayer

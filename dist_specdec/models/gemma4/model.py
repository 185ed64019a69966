"""Gemma 4's dense text stack, and Gemma 3's, which differs in its shape and its manifest."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder, Layer


class Gemma4Layer(Layer):
    """Attention and an MLP, each with an RMSNorm before and after, and a factor on the result."""

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        super().__init__(shard, shape, index)
        name = f"layers.{index}"
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RmsNorm(shard, f"{name}.{place}_layernorm", shape.eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention = Attention(shard, f"{name}.self_attn", shape.layers[index], shape.eps)
        self._mlp = GatedMlp(shard, f"{name}.mlp", shape.activation)
        scalar = f"{name}.layer_scalar"
        self._scalar = shard.scalar(scalar) if scalar in shard.weights else 1.0  # Gemma 3 has none

    def advance(self, x: Residual, rotation: Tensor, kv: PagedKv, batch: Batch) -> Residual:
        attended = self._attention.unsummed(x.operand(self._before_attention), rotation, kv, batch)
        x = x.plus(attended, self._after_attention)
        fed_forward = self._mlp.unsummed(x.operand(self._before_mlp))
        return x.plus(fed_forward, self._after_mlp, self._scalar)


class Gemma4(Decoder):
    """A stack of `Gemma4Layer`s over a scaled embedding."""

    layer = Gemma4Layer

    def embedding_scale(self, shape: ModelShape) -> float:
        return embedding_scale(shape.hidden, self.shard.kernels.dtype)


def embedding_scale(hidden: int, dtype: torch.dtype) -> float:
    """The root of the width, rounded to the model's dtype as in training (73.5 for the 31B)."""
    return torch.tensor(hidden**0.5, dtype=dtype).item()

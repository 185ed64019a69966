"""Gemma 4's text stack, and Gemma 3's, which differs in its shape and its manifest."""

from functools import partial
from typing import cast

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
from dist_specdec.models.common.decoder import Advance, Decoder, Layer
from dist_specdec.models.gemma4.experts import ExpertsBesideMlp
from dist_specdec.models.gemma4.per_layer import PerLayerBlock, PerLayerEmbedding


class Gemma4Layer(Layer):
    """Attention and an MLP, each with an RMSNorm before and after, and a factor on the result.

    The 26B has experts beside the MLP. E2B and E4B have a third block, for per-layer embeddings.
    """

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        super().__init__(shard, shape, index)
        name = f"layers.{index}"
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RmsNorm(shard, f"{name}.{place}_layernorm", shape.eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention = Attention(shard, f"{name}.self_attn", shape.layers[index], shape.eps)
        self._mlp = GatedMlp(shard, f"{name}.mlp", shape.activation)
        experts = shape.experts_at(index)
        self._experts = ExpertsBesideMlp(shard, name, shape, experts) if experts else None
        self._per_layer = PerLayerBlock(shard, name, shape) if shape.per_layer else None
        scalar = f"{name}.layer_scalar"
        self._scalar = shard.scalar(scalar) if scalar in shard.weights else 1.0  # Gemma 3 has none

    def advance(
        self,
        x: Residual,
        rotation: Tensor,
        kv: PagedKv,
        batch: Batch,
        own_input: Tensor | None = None,
    ) -> Residual:
        """`own_input` is this layer's from the `PerLayerEmbedding`, if the model has one."""
        attended = self._attention.unsummed(x.operand(self._before_attention), rotation, kv, batch)
        x = x.plus(attended, self._after_attention)
        fed_forward = self._mlp.unsummed(x.operand(self._before_mlp))
        if self._experts:
            fed_forward = self._experts(x, fed_forward, batch)
        if self._per_layer is None:
            return x.plus(fed_forward, self._after_mlp, self._scalar)
        assert own_input is not None
        return self._per_layer(x.plus(fed_forward, self._after_mlp), own_input, self._scalar)


class Gemma4(Decoder):
    """A stack of `Gemma4Layer`s over a scaled embedding."""

    layer = Gemma4Layer

    def __init__(self, shard: Shard, shape: ModelShape, ids: Tensor | None = None) -> None:
        super().__init__(shard, shape, ids)
        self._per_layer = None
        if shape.per_layer:
            width = shape.per_layer.width
            scale = embedding_scale(width, shard.kernels.dtype)
            self._per_layer = PerLayerEmbedding(shard, shape, width, scale)

    def advances(self, tokens: Tensor, embedded: Tensor) -> list[Advance]:
        if self._per_layer is None:
            return super().advances(tokens, embedded)
        layers = cast(list[Gemma4Layer], self._layers)
        return [
            partial(layer.advance, own_input=own_input)
            for layer, own_input in zip(layers, self._per_layer(tokens, embedded), strict=True)
        ]

    def embedding_scale(self, shape: ModelShape) -> float:
        return embedding_scale(shape.hidden, self.shard.kernels.dtype)


def embedding_scale(hidden: int, dtype: torch.dtype) -> float:
    """The root of the width, rounded to the model's dtype as in training (73.5 for the 31B)."""
    return torch.tensor(hidden**0.5, dtype=dtype).item()

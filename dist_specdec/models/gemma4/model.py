"""Gemma 4's dense text stack."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Attention
from dist_specdec.layers.linear import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.models.common.decoder import Decoder


class Gemma4Layer:
    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        name, self._add = f"layers.{index}", shard.kernels.add
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RmsNorm(shard, f"{name}.{place}_layernorm", shape.eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention = Attention(shard, f"{name}.self_attn", shape.layers[index], shape.eps)
        self._mlp = GatedMlp(shard, f"{name}.mlp", shape)
        self._scalar = shard.scalar(f"{name}.layer_scalar")

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        attended = self._attention(self._before_attention(x), rotation, kv, batch)
        x = self._add(x, self._after_attention(attended))
        return self._add(x, self._after_mlp(self._mlp(self._before_mlp(x))), self._scalar)


class Gemma4(Decoder):
    layer = Gemma4Layer

    def embedding_scale(self, shape: ModelShape) -> float:
        return embedding_scale(shape.hidden, self.shard.kernels.dtype)


def embedding_scale(hidden: int, dtype: torch.dtype) -> float:
    """Rounded to the model's dtype, as in training: 73.5 for the 31B in bf16."""
    return torch.tensor(hidden**0.5, dtype=dtype).item()

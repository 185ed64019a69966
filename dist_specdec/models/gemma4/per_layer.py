"""The per-layer embeddings of Gemma 4's E2B and E4B: a token brings a vector for every layer."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.summation import in_rank_order
from dist_specdec.kernels.interface import Norm
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.models.gemma4.tensors import PER_LAYER_TABLE


class PerLayerEmbedding:
    """Makes each layer's own input: a row of a table, plus a projection of the usual embedding.

    The table is about half of the model. Each rank holds some tokens' rows, and a pass reads only
    those of its tokens.
    """

    def __init__(self, shard: Shard, shape: ModelShape, width: int, scale: float) -> None:
        """Each layer's input has this `width`, and `scale` multiplies the table."""
        kernels = self._kernels = shard.kernels
        self._group = shard.group
        self._width = width
        self._scale = scale
        name = f"{PER_LAYER_TABLE}.weight"
        [(tokens,)] = shard.slices(name)
        self._first = tokens.start
        stays_bf16 = shard.spec(PER_LAYER_TABLE).stays_bf16(shard.weights.stored(name))
        dtype = torch.bfloat16 if stays_bf16 else kernels.dtype
        self._table = shard.once(
            [PER_LAYER_TABLE],
            "table",
            lambda: kernels.pack_table(shard.weights.matrix(name, dtype, tokens)),
        )
        self._projection = Linear(shard, "per_layer_model_projection")
        # Gemma divides the projection by the root of `hidden`. Through a norm, that scales epsilon.
        self._norm = Norm(
            shard.tensor("per_layer_projection_norm.weight"), shape.eps * shape.hidden
        )

    def __call__(self, tokens: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """By layer, `[rows, width]` as some columns of one tensor. `embedded` is scaled already."""
        kernels, group = self._kernels, self._group
        part = kernels.embed(tokens, self._table, self._first, self._scale)
        # One rank has each token and the others give zeros, so any order has the same result.
        looked_up = kernels.all_reduce(part[None], group, in_rank_order(group.size))
        projected = kernels.rms_norm(self._projection(embedded).view(-1, self._width), *self._norm)
        inputs = kernels.add(projected.view(looked_up.shape), looked_up, 2**-0.5)
        return inputs.split(self._width, 1)


class PerLayerBlock:
    """A layer's third block: the stream gates the layer's own input, which is then added to it."""

    def __init__(self, shard: Shard, layer: str, shape: ModelShape) -> None:
        self._kernels = shard.kernels
        self._activation = shape.activation
        self._gate = Linear(shard, f"{layer}.per_layer_input_gate")
        self._projection = Linear(shard, f"{layer}.per_layer_projection")
        self._norm = RmsNorm(shard, f"{layer}.post_per_layer_input_norm", shape.eps)

    def __call__(self, x: Residual, own_input: Tensor, scale: float) -> Residual:
        """The stream after this block, times `scale`."""
        kernels = self._kernels
        both = kernels.concat([self._gate(x.value()), kernels.take_rows(own_input, None)])
        gated = kernels.sum_and_gate(both, self._activation)
        return x.plus(self._projection.unsummed(gated), self._norm, scale)

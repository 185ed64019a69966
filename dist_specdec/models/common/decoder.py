"""The stack that all decoder-only families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.config.plan import FINAL
from dist_specdec.config.shapes import ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary

Advance = Callable[[Residual, Tensor, PagedKv, Batch], Residual]  # as `Layer.advance`


class Layer(ABC):
    """One transformer layer: `[rows, hidden]` to the same, writing its rows' KV as it goes."""

    def __init__(self, shard: Shard, shape: ModelShape, index: int) -> None:
        self._kernels = shard.kernels

    @abstractmethod
    def advance(self, x: Residual, rotation: Tensor, kv: PagedKv, batch: Batch) -> Residual:
        """The residual stream after this layer."""

    def __call__(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        """`advance` on plain tensors, for a layer that stands alone. It takes one more kernel."""
        return self.advance(Residual(self._kernels, x), rotation, kv, batch).value()


class Decoder:
    """A decoder-only language model on one rank. A family subclasses it to name its `layer`."""

    layer: ClassVar[type[Layer]]

    def __init__(self, shard: Shard, shape: ModelShape, ids: Tensor | None = None) -> None:
        """`ids` limits the head to the first tokens of the vocabulary."""
        self.shard = shard
        # First, because packing the largest matrix needs the most room.
        self.vocabulary = Vocabulary(shard, shape, ids, self.embedding_scale(shape))
        self._layers = [self.layer(shard, shape, index) for index in range(len(shape.layers))]
        self._caching_layers = shape.caching_layers
        self._ropes = [layer.rope for layer in shape.layers]
        self._rotaries = {rope: Rotary(shard, rope) for rope in dict.fromkeys(self._ropes)}
        self._norm = RmsNorm(shard, "norm", shape.eps)

    def embedding_scale(self, shape: ModelShape) -> float:
        return 1.0

    def advances(self, tokens: Tensor, embedded: Tensor) -> list[Advance]:
        """Each layer's step in a pass over these tokens. A family may bind further inputs here."""
        return [layer.advance for layer in self._layers]

    def forward(self, cache: KvCache, taps: tuple[int, ...], batch: Batch) -> tuple[Tensor, ...]:
        """The normed states `[rows, hidden]` and, if any, the taps `[rows, taps x hidden]`.

        Tap k is the input of layer k, and `FINAL` is the normed state.
        """
        rotations = {rope: rotary(batch) for rope, rotary in self._rotaries.items()}
        x = Residual(self.shard.kernels, self.vocabulary.embed(batch.tokens))
        tapped = {0: x} if 0 in taps else {}
        for index, advance in enumerate(self.advances(batch.tokens, x.value())):
            x = advance(x, rotations[self._ropes[index]], cache.layers[index], batch)
            if index + 1 in taps:
                tapped[index + 1] = x
        hidden = x.normed(self._norm)
        if not taps:
            return (hidden,)
        states = [hidden if tap == FINAL else tapped[tap].value() for tap in taps]
        return hidden, self.shard.kernels.concat(states)

    def forward_for(self, cache: KvCache, batch: Batch, rows: Tensor) -> Tensor:
        """The normed states of these `rows` alone, which are the last ones of each sequence.

        The others stop once they have left their KV. This pass cannot be recorded.
        """
        kernels, split = self.shard.kernels, self._caching_layers
        few = Batch(batch.data[:, rows].contiguous())
        x: Residual | None = None
        for own, layers in (batch, range(split)), (few, range(split, len(self._layers))):
            rotations = {rope: rotary(own) for rope, rotary in self._rotaries.items()}
            embedded = self.vocabulary.embed(own.tokens)
            advances = self.advances(own.tokens, embedded)
            x = Residual(kernels, kernels.take_rows(x.value(), rows) if x else embedded)
            for index in layers:
                x = advances[index](x, rotations[self._ropes[index]], cache.layers[index], own)
        assert x
        return x.normed(self._norm)

"""T5 and M2M-100. The encoder fills the source's pages once; the decoder only reads them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.config.shapes import EncoderShape, ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.attention import Attention, QkvProjection, Rotary
from dist_specdec.layers.mlp import GatedMlp, ReluMlp
from dist_specdec.layers.norm import LayerNorm, RmsNorm
from dist_specdec.layers.relative_attention import DistanceBias, RelativeAttention
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.common.decoder import Decoder


def _encoder_of(shape: ModelShape) -> EncoderShape:
    assert shape.encoder
    return shape.encoder


def _norm(shard: Shard, module: str, shape: ModelShape) -> Callable[[Tensor], Tensor]:
    return (LayerNorm if _encoder_of(shape).biased else RmsNorm)(shard, module, shape.eps)


class _Block:
    """Self-attention and an MLP, each after a norm. A decoder reads the source in between."""

    def __init__(self, shard: Shard, shape: ModelShape, name: str, attn: str) -> None:
        encoder = _encoder_of(shape)
        layer = shape.layers[0]
        self._add = shard.kernels.add
        self._attention_norm = _norm(shard, f"{name}.attn_norm", shape)
        self._attention: Callable[[Tensor, Any, PagedKv, Batch], Tensor] = (
            RelativeAttention(shard, f"{name}.{attn}", layer)
            if encoder.buckets
            else Attention(shard, f"{name}.{attn}", layer, shape.eps)
        )
        self._mlp_norm = _norm(shard, f"{name}.mlp_norm", shape)
        self._mlp = (
            GatedMlp(shard, f"{name}.mlp", shape.activation)
            if encoder.gated
            else ReluMlp(shard, f"{name}.mlp", squared=False)
        )

    def attend(self, x: Tensor, positions: Any, kv: PagedKv, batch: Batch) -> Tensor:
        return self._add(x, self._attention(self._attention_norm(x), positions, kv, batch))

    def finish(self, x: Tensor) -> Tensor:
        return self._add(x, self._mlp(self._mlp_norm(x)))


class _Input:
    """A stack's first states, and what its self-attention needs to know of the positions."""

    def __init__(self, shard: Shard, shape: ModelShape, ids: Tensor | None, causal: bool) -> None:
        encoder = _encoder_of(shape)
        self.vocabulary = Vocabulary(shard, shape, ids, encoder.embedding_scale)
        self._pad = encoder.pad
        self._rotary = Rotary(shard, shape.layers[0].rope)
        self._distances = None
        if encoder.buckets:
            module = "distances" if causal else "encoder.distances"
            self._distances = DistanceBias(shard, module, encoder, causal)
        else:
            self._sinusoids = _sinusoids(shape).to(shard.kernels.device)

    def __call__(self, batch: Batch, counts: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The states; a rotation by zero, which the kernels need; and attention's `positions`.

        `counts` are the rows' positions without padding, and `table` is the block table.
        """
        x = self.vocabulary.embed(batch.tokens)
        rotation = self._rotary(batch)
        if self._distances:
            return x, rotation, self._distances(batch, table)
        return (
            x + self._sinusoids[counts] * (batch.tokens != self._pad)[:, None],
            rotation,
            rotation,
        )


def _sinusoids(shape: ModelShape) -> Tensor:
    """`[positions, sin | cos]`. M2M-100 counts its positions from the id after the padding's."""
    half, first = shape.hidden // 2, _encoder_of(shape).pad + 1
    frequencies = (torch.arange(half).float() * -(math.log(10_000) / (half - 1))).exp()
    angles = torch.arange(first, first + shape.max_positions)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class Encoder:
    """The encoder stack, which reads a request's source once, into cross-attention KV."""

    def __init__(self, shard: Shard, shape: ModelShape, cache: KvCache, target_vocab: int) -> None:
        encoder = _encoder_of(shape)
        self._cache = cache
        self._device = shard.kernels.device
        self._pad = encoder.pad
        # With the decoder's ids, so that the two share one embedding and one head.
        ids = torch.arange(min(shape.vocab, target_vocab))
        self._input = _Input(shard, shape, ids, causal=False)
        self._blocks = [
            _Block(shard, shape, f"encoder.{index}", "attn") for index in range(encoder.layers)
        ]
        self._norm = _norm(shard, "encoder.norm", shape)
        self._stores = [
            QkvProjection(shard, f"encoder.cross.{index}", layer, shape.eps, queries=False)
            for index, layer in enumerate(shape.layers)
        ]

    def encode(self, sources: Mapping[int, list[int]]) -> None:
        """Write cross-attention's keys and values for each slot's source."""
        batch = Batch.of_runs(((slot, 0, ids) for slot, ids in sources.items()), self._device)
        lengths = [len(ids) for ids in sources.values()]
        ends = self._cache.source_ends
        ends[upload(list(sources), self._device)] = upload(lengths, self._device) - 1
        batch = batch.with_horizons(ends[batch.slots])  # every row sees its whole source
        counted = (batch.tokens != self._pad).split(lengths)  # padding takes no position
        counts = torch.cat([each.cumsum(0) - 1 for each in counted])
        # A layer's own keys are dead once it has run, so they borrow pages that are filled last.
        scratch = self._cache.source[0]
        x, rotation, positions = self._input(batch, counts, scratch.table)
        for block in self._blocks:
            x = block.finish(block.attend(x, positions, scratch, batch))
        x = self._norm(x)
        for store, kv in zip(self._stores, self._cache.source, strict=True):
            store(x, rotation, kv, batch)


class CrossAttendingDecoder(Decoder):
    """The decoder stack, whose layers also attend to the source.

    It shares the decoder-only stack's interface, but none of its layers.
    """

    def __init__(self, shard: Shard, shape: ModelShape, ids: Tensor | None = None) -> None:
        shard.forbid_replay()
        self.shard = shard
        self._head_scale = _encoder_of(shape).head_scale
        self._input = _Input(shard, shape, ids, causal=True)
        self.vocabulary = self._input.vocabulary
        self._blocks = [
            (
                _Block(shard, shape, f"layers.{index}", "self_attn"),
                _norm(shard, f"layers.{index}.cross_norm", shape),
                Attention(shard, f"layers.{index}.cross_attn", layer, shape.eps, writes=False),
            )
            for index, layer in enumerate(shape.layers)
        ]
        self._last_norm = _norm(shard, "norm", shape)

    def forward(self, cache: KvCache, taps: tuple[int, ...], batch: Batch) -> tuple[Tensor, ...]:
        across = batch.with_horizons(cache.source_ends[batch.slots])
        x, rotation, positions = self._input(batch, batch.positions, cache.layers[0].table)
        for index, (block, norm, cross) in enumerate(self._blocks):
            x = block.attend(x, positions, cache.layers[index], batch)
            x = self.shard.kernels.add(x, cross(norm(x), rotation, cache.source[index], across))
            x = block.finish(x)
        return (self._last_norm(x) * self._head_scale,)

"""The EAGLE-3 head. Row t reads token t + 1 and the target's feature at t, and predicts t + 2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.drafters.base import ChainDrafter
from dist_specdec.drafters.taps import TapBuffer
from dist_specdec.kernels.interface import Batch
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import RowParallel
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.llama import LlamaLayer
from dist_specdec.protocol import Work
from dist_specdec.spec.plan import Draft


class Eagle3(ChainDrafter):
    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        shape = draft.checkpoint.shape
        self._kernels, self._kv = shard.kernels, cache.layers[0]
        self._norm_before_residual = draft.settings.norm_before_residual
        self._tap_share = shard.share(len(draft.taps) * shape.hidden)
        self._fc = RowParallel(shard, "fc", self._tap_share)
        self._hidden_norm = RmsNorm(shard, "layers.0.hidden_norm", shape.eps)
        self._layer = LlamaLayer(shard, shape, 0)
        self._rotary = Rotary(shard, shape.layers[0].rope)
        self._norm = RmsNorm(shard, "norm", shape.eps)
        self._taps = TapBuffer()
        vocabulary = Vocabulary(shard, shape, torch.tensor(draft.settings.target_ids))
        super().__init__(shard, draft, vocabulary, target_vocab, self._forward)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        features = self._fc(taps[:, self._tap_share.start : self._tap_share.stop].contiguous())
        self._taps.put(work, features)

    def catch_up(self, work: Sequence[Work], data: Tensor) -> tuple[Tensor, ...]:
        features = self._taps.take(work)
        if any(each.chain for each in work):
            return self._run(features, data)
        # With one layer, keys and values are all that later rows need from these.
        batch = Batch(data)
        inputs = self._attention_input(self._hidden_norm(features), batch)
        self._layer.attention.store(inputs, self._rotary(batch), self._kv, batch)
        return ()

    def _forward(self, features: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input, and the un-normed state that stands in for the next row's feature."""
        batch, normed = Batch(data), self._hidden_norm(features)
        inputs = self._attention_input(normed, batch)
        attended = self._layer.attention(inputs, self._rotary(batch), self._kv, batch)
        state = self._layer.finish(normed if self._norm_before_residual else features, attended)
        return self._norm(state), state

    def _attention_input(self, normed: Tensor, batch: Batch) -> Tensor:
        embedded = self._layer.input_norm(self._vocabulary.embed(batch.tokens))
        return self._kernels.concat([embedded, normed])

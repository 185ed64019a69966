"""The EAGLE-3 head. Row t reads token t + 1 and the target's feature at t, and predicts t + 2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import take_rows
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import ChainDrafter, rows_of
from dist_specdec.drafters.common.taps import TapBuffer
from dist_specdec.kernels.batch import Batch
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import ColumnParallel, RowParallel
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.llama.model import LlamaLayer
from dist_specdec.protocol import Work


def _norm_if_stored(shard: Shard, module: str, eps: float) -> RmsNorm | None:
    return RmsNorm(shard, module, eps) if f"{module}.weight" in shard.weights else None


class _Projection:
    """From `[rows, taps x the target's width]` to `[rows, hidden]`."""

    def __init__(self, shard: Shard, taps: int, eps: float) -> None:
        self._whole_norm = _norm_if_stored(shard, "input_norm", eps)
        norms = (_norm_if_stored(shard, f"fc_norm.{index}", eps) for index in range(taps))
        self._tap_norms = list(filter(None, norms))
        self._share = shard.share(shard.weights.stored("fc.weight").shape[1])
        self._fc = RowParallel(shard, "fc", self._share)

    def __call__(self, taps: Tensor) -> Tensor:
        if self._whole_norm:
            taps = self._whole_norm(taps)
        if norms := self._tap_norms:
            pairs = zip(norms, taps.chunk(len(norms), 1), strict=True)
            taps = torch.cat([norm(tap.contiguous()) for norm, tap in pairs], 1)
        return self._fc(taps[:, self._share.start : self._share.stop].contiguous())


class _Layer(LlamaLayer):
    """A fused layer attends over the embedding beside the state; any other is a stock one."""

    def __init__(self, shard: Shard, draft: Draft, index: int) -> None:
        super().__init__(shard, draft.checkpoint.shape, index)
        name, eps = f"layers.{index}.hidden_norm", draft.checkpoint.shape.eps
        self._hidden_norm = _norm_if_stored(shard, name, eps)
        self._concat = shard.kernels.concat
        self._norm_before_residual = draft.settings.norm_before_residual

    def begin(self, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the attention's input."""
        if not self._hidden_norm:
            return state, self.input_norm(state)
        normed = self._hidden_norm(state)
        inputs = self._concat([self.input_norm(embedded), normed])
        return normed if self._norm_before_residual else state, inputs


class Eagle3(ChainDrafter):
    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        shape, settings = draft.checkpoint.shape, draft.settings
        self._kernels, self._kv, self._taps = shard.kernels, cache.layers, TapBuffer()
        projects = "fc.weight" in shard.weights
        self._project = _Projection(shard, len(draft.taps), shape.eps) if projects else None
        self._embedding_norm = _norm_if_stored(shard, "enorm", shape.eps)
        self._mix = None
        if "eh_proj.weight" in shard.weights:  # whole on every rank: a pass cannot slice its inputs
            self._mix = ColumnParallel(shard, {"eh_proj": range(shape.hidden)})
        self._layers = [_Layer(shard, draft, index) for index in range(len(shape.layers))]
        self._rotary = Rotary(shard, shape.layers[0].rope)
        self._norm, self._norm_output = RmsNorm(shard, "norm", shape.eps), settings.norm_output
        ids = torch.tensor(settings.target_ids)
        vocabulary = Vocabulary(shard, shape, ids, settings.embedding_scale)
        super().__init__(shard, draft, vocabulary, target_vocab, self._forward)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        # Projected later, which spares the rejected rows, and a resting drafter most passes.
        self._taps.put(work, taps)

    def catch_up(self, work: Sequence[Work], data: Tensor, wanted: list[int]) -> Sequence[Tensor]:
        features = self._taps.take(work)
        features = self._project(features) if self._project else features
        if wanted and all(w.draft_end - w.draft_start <= 1 + MAX_CHAIN for w in work):
            return rows_of(self._run(features, data), wanted)
        # Of a prompt or a backlog, only the rows that start chains need more than their keys.
        self._forward(features, data, keys_only=True)
        if not wanted:
            return ()
        return self._run(take_rows(features, wanted), take_rows(data.T, wanted).T.contiguous())

    def _forward(self, state: Tensor, data: Tensor, keys_only: bool = False) -> tuple[Tensor, ...]:
        """The head's input, and the state that stands in for the next row's feature.

        `keys_only` stops at the last layer's keys and values, which is all that later rows need.
        """
        batch = Batch(data)
        embedded, rotation = self._vocabulary.embed(batch.tokens), self._rotary(batch)
        if self._mix:
            first = self._embedding_norm(embedded) if self._embedding_norm else embedded
            state = self._mix(self._kernels.concat([first, state]))
        for layer, kv in zip(self._layers, self._kv, strict=True):
            residual, inputs = layer.begin(state, embedded)
            if keys_only and layer is self._layers[-1]:
                layer.attention.store(inputs, rotation, kv, batch)
                return ()
            state = layer.finish(residual, layer.attention(inputs, rotation, kv, batch))
        normed = self._norm(state)
        return normed, normed if self._norm_output else state

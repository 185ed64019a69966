"""Gemma 4's assistant. It writes no KV: its queries read the target's cache.

Every step of a chain stands at the newest token's position, and sees the rows before that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import take_rows
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import Sequences, behind, chain_starts
from dist_specdec.drafters.common.taps import TapBuffer
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import ColumnParallel
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.gemma4.model import Gemma4Layer, embedding_scale
from dist_specdec.protocol import Work


class Assistant:
    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        shape = draft.checkpoint.shape
        backbone = shard.weights.stored("post_projection.weight").shape[0]  # the target's width
        self._kernels, self._taps = shard.kernels, TapBuffer()
        # Whole on every rank: they are small, and splitting each would cost a collective.
        self._pre = ColumnParallel(shard, {"pre_projection": range(shape.hidden)})
        self._post = ColumnParallel(shard, {"post_projection": range(backbone)})
        self._layers = [
            (Gemma4Layer(shard, shape, index), layer.rope, cache.layers[index])
            for index, layer in enumerate(shape.layers)
        ]
        self._rotaries = {layer.rope: Rotary(shard, layer.rope) for layer in shape.layers}
        self._norm = RmsNorm(shard, "norm", shape.eps)
        scale = draft.settings.embedding_scale or embedding_scale(backbone, shard.kernels.dtype)
        self._vocabulary = Vocabulary(shard, shape, scale=scale)
        self._sampler = Sampler(shard, self._vocabulary, target_vocab)
        self._run = shard.replayable(self._forward)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        self._taps.put(work, taps)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        device, lagging = self._kernels.device, behind(work)
        states = self._taps.take(lagging) if lagging else None
        if states is None or not (active := [w for w in lagging if w.chain]):
            return torch.empty(0, dtype=torch.int32, device=device)
        states = take_rows(states, chain_starts(active))  # it needs only the newest of each
        columns = [
            (sequences[w.slot].tokens[w.draft_end], w.draft_end, w.slot, w.draft_end - 1)
            for w in active
        ]
        data = upload(list(zip(*columns, strict=True)), device)
        table = torch.empty(len(active), active[0].chain, dtype=torch.int32, device=device)
        chains = dict(zip((w.slot for w in active), table, strict=True))
        for depth in range(table.shape[1]):
            active = [w for w in active if w.chain > depth]
            rows = [Row(sequences[w.slot], depth, chains[w.slot]) for w in active]
            hidden, states = self._run(states[: len(rows)], data[:, : len(rows)])
            drafts = self._sampler.sample(self._vocabulary.logits(hidden), rows)
            table[: len(rows), depth] = data[0, : len(rows)] = drafts
        return torch.cat([chains[w.slot][: w.chain] for w in work if w.chain])

    def _forward(self, states: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input, and what stands in for the target's state in the next step."""
        batch = Batch(data)
        rotations = {rope: rotary(batch) for rope, rotary in self._rotaries.items()}
        x = self._pre(self._kernels.concat([self._vocabulary.embed(batch.tokens), states]))
        for layer, rope, kv in self._layers:
            x = layer(x, rotations[rope], kv, batch)
        hidden = self._norm(x)
        return hidden, self._post(hidden)

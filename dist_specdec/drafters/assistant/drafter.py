"""Gemma 4's assistant. It writes no KV: its queries read the target's cache.

Every step of a chain stands at the newest token's position, and sees the rows before that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.cache.sequence import Sequences
from dist_specdec.drafters.assistant.config import AssistantSettings
from dist_specdec.drafters.common.chain import behind, chain_starts
from dist_specdec.drafters.common.taps import TapBuffer
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch, BatchRow, take_rows
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.sampler import SampledRow
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.gemma4.model import Gemma4Layer, embedding_scale
from dist_specdec.protocol import Work


class Assistant:
    """Drafts a token a pass, from the newest token and the target's final state before it."""

    def __init__(self, setup: DrafterSetup[AssistantSettings]) -> None:
        shard, draft, cache = setup.shard, setup.draft, setup.cache
        shape = draft.checkpoint.shape
        backbone = shard.spec("post_projection").shape[0]  # the target's width
        self._kernels = shard.kernels
        self._taps = TapBuffer()
        self._pre = Linear(shard, "pre_projection")
        self._post = Linear(shard, "post_projection")
        self._layers = [
            (Gemma4Layer(shard, shape, index), layer.rope, cache.layers[index])
            for index, layer in enumerate(shape.layers)
        ]
        self._rotaries = {layer.rope: Rotary(shard, layer.rope) for layer in shape.layers}
        self._norm = RmsNorm(shard, "norm", shape.eps)
        scale = draft.settings.embedding_scale or embedding_scale(backbone, shard.kernels.dtype)
        ids = torch.arange(min(shard.spec("lm_head").shape[0], setup.target_vocab))
        self._vocabulary = Vocabulary(shard, shape, ids, scale)
        self._sampler = setup.sampler(self._vocabulary)
        self._run = shard.replayable(self._forward)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        self._taps.put(work, taps)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        device = self._kernels.device
        lagging = behind(work)
        states = self._taps.take(lagging) if lagging else None
        if states is None or not (active := [w for w in lagging if w.chain]):
            return torch.empty(0, dtype=torch.int32, device=device)
        states = take_rows(states, chain_starts(active))  # it needs only the newest of each
        newest = [
            BatchRow(
                sequences[w.slot].tokens[w.draft_end], w.draft_end, w.slot, horizon=w.draft_end - 1
            )
            for w in active
        ]
        batch = Batch.of_rows(newest, device)
        drafts = torch.empty(len(active), active[0].chain, dtype=torch.int32, device=device)
        chains = dict(zip((w.slot for w in active), drafts, strict=True))
        for depth in range(active[0].chain):
            active = [w for w in active if w.chain > depth]
            if len(active) < len(batch):
                batch = batch.select(slice(len(active)))
            hidden, states = self._run(batch, states[: len(active)])
            rows = [SampledRow(sequences[w.slot], depth, chains[w.slot]) for w in active]
            tokens = self._sampler.sample(self._vocabulary.logits(hidden), rows)
            drafts[: len(active), depth] = tokens
            batch.tokens.copy_(tokens)
        return torch.cat([chains[w.slot][: w.chain] for w in work if w.chain])

    def _forward(self, batch: Batch, states: Tensor) -> tuple[Tensor, Tensor]:
        """The output head's input, and what stands in for the target's state in the next pass."""
        rotations = {rope: rotary(batch) for rope, rotary in self._rotaries.items()}
        x = self._pre(self._kernels.concat([self._vocabulary.embed(batch.tokens), states]))
        for layer, rope, kv in self._layers:
            x = layer(x, rotations[rope], kv, batch)
        hidden = self._norm(x)
        return hidden, self._post(hidden)

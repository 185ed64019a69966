"""PARD: one causal pass over the new tokens and `chain - 1` masks proposes the whole chain."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import pack_rows, take_rows
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import Sequences
from dist_specdec.drafters.model.drafter import load_model
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.protocol import Work


class Pard:
    """The masks' rows lie past `draft_end`, so the next round overwrites them."""

    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        model = load_model(shard, draft, target_vocab)
        self._device, self._mask = shard.kernels.device, draft.settings.mask_token_id
        self._vocabulary = model.vocabulary
        self._sampler = Sampler(shard, model.vocabulary, target_vocab)
        self._run = shard.replayable(partial(model.forward, cache, ()))

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        pass

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        runs, rows, end = [], [], 0
        predicting: list[int] = []
        for each in work:
            if each.draft_end > each.draft_start:
                sequence = sequences[each.slot]
                tokens = sequence.tokens[each.draft_start : each.draft_end]
                tokens += [self._mask] * (each.chain - 1)
                runs.append((each.slot, each.draft_start, tokens))
                end += len(tokens)
                predicting += range(end - each.chain, end)
                rows += [Row(sequence, depth) for depth in range(each.chain)]
        if runs:
            (hidden,) = self._run(pack_rows(runs, self._device))
        if not rows:
            return torch.empty(0, dtype=torch.int32, device=self._device)
        return self._sampler.sample(self._vocabulary.logits(take_rows(hidden, predicting)), rows)

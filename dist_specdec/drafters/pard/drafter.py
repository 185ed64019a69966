"""PARD: one causal pass over the new tokens and `chain - 1` masks proposes the whole chain."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dist_specdec.cache.sequence import Sequences
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.drafters.model.drafter import load_model
from dist_specdec.drafters.pard.config import PardSettings
from dist_specdec.kernels.batch import Batch, take_rows
from dist_specdec.layers.sampler import SampledRow
from dist_specdec.protocol import Work


class Pard:
    """A draft model that predicts a token from each of a run of mask tokens.

    The masks' rows lie past `draft_end`, so the next round overwrites them.
    """

    def __init__(self, setup: DrafterSetup[PardSettings]) -> None:
        model = load_model(setup)
        self._device = setup.shard.kernels.device
        self._mask = setup.draft.settings.mask_token
        self._vocabulary = model.vocabulary
        self._sampler = setup.sampler(model.vocabulary)
        self._run = setup.shard.replayable(partial(model.forward, setup.cache, ()))

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        pass

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        runs = []
        rows = []
        end = 0
        predicting: list[int] = []  # the batch's rows whose logits give drafts
        for item in work:
            if item.draft_end > item.draft_start:
                sequence = sequences[item.slot]
                tokens = sequence.tokens[item.draft_start : item.draft_end]
                tokens += [self._mask] * (item.chain - 1)
                runs.append((item.slot, item.draft_start, tokens))
                end += len(tokens)
                predicting += range(end - item.chain, end)
                rows += [SampledRow(sequence, depth) for depth in range(item.chain)]
        if runs:
            (hidden,) = self._run(Batch.of_runs(runs, self._device))
        if not rows:
            return torch.empty(0, dtype=torch.int32, device=self._device)
        return self._sampler.sample(self._vocabulary.logits(take_rows(hidden, predicting)), rows)

"""The target's half of a step."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import pack_rows, take_rows
from dist_specdec.drafters.base import Sequences
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.models.decoder import Decoder
from dist_specdec.protocol import Outcome, Work
from dist_specdec.spec.plan import Plan


class Verifier:
    def __init__(self, plan: Plan, model: Decoder, cache: KvCache) -> None:
        shard = model.shard
        self._vocabulary, self._device = model.vocabulary, shard.kernels.device
        self._sampler = Sampler(shard, model.vocabulary, plan.target.shape.vocab)
        forward = partial(model.forward, cache, plan.draft.taps if plan.draft else ())
        self._forward = shard.kernels.replayable(forward, shard.group)

    def verify(
        self, work: Sequence[Work], sequences: Sequences, drafts: Sequence[list[int]]
    ) -> tuple[list[Outcome], Tensor | None]:
        """One pass over prefill chunks, newest tokens and drafts alike. Also returns the taps."""
        runs, rows, end = [], [], 0
        sampled: list[int] = []
        for each, own in zip(work, drafts, strict=True):
            sequence = sequences[each.slot]
            runs.append((each.slot, each.start, sequence.tokens[each.start : each.end] + own))
            end += each.rows
            if each.samples:
                rows += [Row(sequence, own[:depth]) for depth in range(len(own) + 1)]
                sampled += range(end - len(own) - 1, end)
        hidden, *taps = self._forward(pack_rows(runs, self._device))

        outcomes = [Outcome(own, []) for own in drafts]
        if rows:
            logits = self._vocabulary.logits(take_rows(hidden, sampled))
            tokens, first = self._sampler.sample(logits, rows), 0
            for each, outcome in zip(work, outcomes, strict=True):
                if not each.samples:
                    continue
                outcome.tokens = tokens[first : first + each.chain + 1]
                if (count := sequences[each.slot].sampling.logprobs) is not None:
                    outcome.logprobs = [
                        self._sampler.logprobs(logits[row], token, count)
                        for row, token in enumerate(outcome.tokens, first)
                    ]
                first += each.chain + 1
        return outcomes, taps[0] if taps else None

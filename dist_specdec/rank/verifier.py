"""The target's half of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import pack_rows, take_rows
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.common.chain import Sequences
from dist_specdec.kernels.transfer import download, upload
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.protocol import NO_DRAFT, Outcome, Work


@dataclass(frozen=True)
class Verdict:
    """What a pass left on the device. `tokens` and `logits` have the rows that sample."""

    drafts: Tensor
    tokens: Tensor | None
    logits: Tensor | None
    taps: Tensor | None


class Verifier:
    def __init__(self, plan: Plan, model: Decoder, cache: KvCache) -> None:
        shard = model.shard
        self._vocabulary, self._device = model.vocabulary, shard.kernels.device
        self._sampler = Sampler(shard, model.vocabulary, plan.target.shape.vocab)
        taps = plan.draft.taps if plan.draft else ()
        self._forward = shard.replayable(partial(model.forward, cache, taps))

    def verify(self, work: Sequence[Work], sequences: Sequences, drafts: Tensor) -> Verdict:
        """One pass over prefill chunks, newest tokens and `drafts`, which are laid end to end."""
        runs, rows, end = [], [], 0
        sampled: list[int] = []
        drafted: list[int] = []
        fed = drafts.clamp(min=0)  # any token will do for NO_DRAFT, which is never accepted
        for each, own in zip(work, fed.split([each.chain for each in work]), strict=True):
            sequence = sequences[each.slot]
            tokens = sequence.tokens[each.start : each.end]
            tokens += each.given or [0] * each.chain
            runs.append((each.slot, each.start, tokens))
            end += each.rows
            drafted += range(end - each.chain, end)
            if each.samples:
                if each.given and sequence.sampling.penalises:
                    own = upload(each.given, self._device)
                rows += [Row(sequence, depth, own) for depth in range(each.drafts + 1)]
                sampled += range(end - each.drafts - 1, end)
        data = pack_rows(runs, self._device)
        if drafted:
            data[0, upload(drafted, self._device)] = fed
        hidden, *taps = self._forward(data)
        logits = self._vocabulary.logits(take_rows(hidden, sampled)) if rows else None
        chosen = None if logits is None else self._sampler.sample(logits, rows)
        return Verdict(drafts, chosen, logits, taps[0] if taps else None)

    def read(self, work: Sequence[Work], sequences: Sequences, verdict: Verdict) -> list[Outcome]:
        """The round's one wait for the device, unless log-probabilities are wanted."""
        if verdict.tokens is None or verdict.logits is None:
            return [Outcome([], []) for _ in work]
        values = download(torch.cat([verdict.tokens, verdict.drafts]))
        count, row = len(verdict.tokens), 0
        outcomes = read_outcomes(work, values[count:], values[:count])
        for each, outcome in zip(work, outcomes, strict=True):
            if outcome.tokens and (top := sequences[each.slot].sampling.logprobs) is not None:
                outcome.logprobs = [
                    self._sampler.logprobs(verdict.logits[index], token, top)
                    for index, token in enumerate(outcome.tokens, row)
                ]
            row += len(outcome.tokens)
        return outcomes


def read_outcomes(work: Sequence[Work], drafts: list[int], tokens: list[int]) -> list[Outcome]:
    """Deal out the drafter's drafts and the target's tokens, each laid end to end."""
    proposed, chosen = iter(drafts), iter(tokens)
    return [
        Outcome(
            [*each.given, *(token for token in islice(proposed, each.chain) if token != NO_DRAFT)],
            list(islice(chosen, (each.drafts + 1) * each.samples)),
        )
        for each in work
    ]

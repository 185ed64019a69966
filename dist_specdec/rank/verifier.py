"""The target's half of a step: one pass over new tokens and drafts, and its own token for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import Sequences
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.batch import Batch, take_rows
from dist_specdec.kernels.transfer import download, upload
from dist_specdec.layers.sampler import SampledRow, Sampler
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.protocol import NO_DRAFT, Outcome, Work


@dataclass(frozen=True)
class TargetPass:
    """What the target's pass left on the device."""

    drafts: Tensor  # [drafts], as they were proposed
    tokens: Tensor | None  # [sampled rows]: the target's own choices; None if no row samples
    logits: Tensor | None  # [sampled rows, this rank's tokens]
    taps: Tensor | None  # [all rows, taps x hidden], if the drafter reads any


class Verifier:
    """Runs the target on one rank. It reports tokens; the driver decides what is accepted."""

    def __init__(self, plan: Plan, model: Decoder, cache: KvCache, sampler: Sampler) -> None:
        self._vocabulary = model.vocabulary
        self._device = model.shard.kernels.device
        self._sampler = sampler
        taps = plan.draft.taps if plan.draft else ()
        self._forward = model.shard.replayable(partial(model.forward, cache, taps))

    def verify(self, work: Sequence[Work], sequences: Sequences, drafts: Tensor) -> TargetPass:
        """One pass over prefill chunks, newest tokens and `drafts`, which are laid end to end.

        A sequence's rows take the positions from `Work.start` on. That overwrites the KV of any
        drafts that were rejected in its last round, which is how the target's cache is trimmed.
        """
        runs = []
        rows = []
        end = 0  # of the batch so far
        sampled: list[int] = []  # the batch's rows whose logits are needed
        drafted: list[int] = []  # and those whose tokens are the drafter's
        fed = drafts.clamp(min=0)  # any token will do for NO_DRAFT, which is never accepted
        for item, draft_ids in zip(work, fed.split([item.chain for item in work]), strict=True):
            sequence = sequences[item.slot]
            tokens = sequence.tokens[item.start : item.end]
            tokens += item.given or [0] * item.chain
            runs.append((item.slot, item.start, tokens))
            end += item.rows
            drafted += range(end - item.chain, end)
            if item.samples:
                if item.given and sequence.sampling.penalises:
                    draft_ids = upload(item.given, self._device)
                rows += [SampledRow(sequence, depth, draft_ids) for depth in range(item.drafts + 1)]
                sampled += range(end - item.drafts - 1, end)
        batch = Batch.of_runs(runs, self._device)
        if drafted:
            batch.tokens[upload(drafted, self._device)] = fed
        hidden, *taps = self._forward(batch)
        logits = self._vocabulary.logits(take_rows(hidden, sampled)) if rows else None
        chosen = None if logits is None else self._sampler.sample(logits, rows)
        return TargetPass(drafts, chosen, logits, taps[0] if taps else None)

    def read(self, work: Sequence[Work], sequences: Sequences, done: TargetPass) -> list[Outcome]:
        """Bring a pass's tokens to the host: the round's one wait, but for log-probabilities."""
        if done.tokens is None or done.logits is None:
            return [Outcome([], []) for _ in work]
        values = download(torch.cat([done.tokens, done.drafts]))
        count = len(done.tokens)
        outcomes = read_outcomes(work, values[count:], values[:count])
        row = 0
        for item, outcome in zip(work, outcomes, strict=True):
            if outcome.tokens and (top := sequences[item.slot].sampling.logprobs) is not None:
                outcome.logprobs = [
                    self._sampler.logprobs(done.logits[index], token, top)
                    for index, token in enumerate(outcome.tokens, row)
                ]
            row += len(outcome.tokens)
        return outcomes


def read_outcomes(work: Sequence[Work], drafts: list[int], tokens: list[int]) -> list[Outcome]:
    """Deal out the drafter's drafts and the target's tokens, each laid end to end, by sequence."""
    proposed, chosen = iter(drafts), iter(tokens)
    return [
        Outcome(
            [*item.given, *(token for token in islice(proposed, item.chain) if token != NO_DRAFT)],
            list(islice(chosen, item.drafts + 1)) if item.samples else [],
        )
        for item in work
    ]

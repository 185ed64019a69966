"""The logits that a drafter's ranks hand to their samplers, for comparing with an oracle's."""

from contextlib import contextmanager

import torch

from tests.builders import threaded
from tests.models.oracles import proposals

# So hot that the noise, which target and drafter share, makes even random weights agree at times.
HOT = {"temperature": 2, "seed": 1, "max_tokens": 28, "ignore_eos": True, "trace": True}


@contextmanager
def watched(target, **options):
    """Yields a handle, and rows over the target's ids by the committed tokens and the depth."""
    seen = {}

    def watch(sampler, vocab):
        sample = sampler.sample

        def recording(logits, rows):
            for own, row in zip(logits, rows, strict=True):
                key = tuple(row.sequence.tokens), row.depth
                seen.setdefault(key, torch.full([vocab], -torch.inf))[sampler._ids] = own
            return sample(logits, rows)

        sampler.sample = recording

    with threaded(target, **options) as (engine, ranks):
        for rank in ranks._ranks:
            if drafter := rank._runners[0].drafter:
                watch(drafter._sampler, ranks.plan.target.shape.vocab)
        yield engine, seen


def assert_logits_match(result, seen, oracle):
    """`oracle(committed, drafts)` gives a row of logits for each draft."""
    ids, rounds = result.prompt_token_ids + result.token_ids, proposals(result)
    for known, drafts in rounds.items():
        ours = torch.stack([seen[tuple(ids[:known]), depth] for depth in range(len(drafts))])
        torch.testing.assert_close(ours, oracle(ids[:known], drafts), rtol=0, atol=1e-3)


def assert_rounds_vary(result):
    """Ten or more rounds had a rejection, and some of those came after an acceptance."""
    rejected = [each["accepted"] for each in result.trace if each["proposed"][each["accepted"] :]]
    assert len(rejected) >= 10 and 0 in rejected and max(rejected) > 0

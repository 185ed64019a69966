"""The logits that a drafter's ranks hand to their samplers, for comparing with an oracle's."""

from contextlib import contextmanager

import torch

from dist_specdec.cache.layout import locate_nodes
from dist_specdec.layers.sampler import Sampler
from tests.builders import threaded
from tests.models.oracles import proposals

# So hot that the noise, which target and drafter share, makes even random weights agree at times.
HOT = {"temperature": 2, "seed": 1, "max_tokens": 28, "ignore_eos": True, "trace": True}


class DraftLogits(dict):
    """Rows of a drafter's logits, by the committed tokens and the depth. Ranks fill it in if they
    are given `sampler`. A row is over the target's ids, or else over the drafter's own.
    """

    def __init__(self, target_ids=True):
        self.target_ids = target_ids

    def sampler(self, shard, vocabulary, state):
        seen, columns, width = self, vocabulary.local_ids, state.tallies.shape[1]
        if not self.target_ids:
            first = sum(vocabulary.widths[: shard.group.rank])
            columns, width = slice(first, first + len(columns)), len(vocabulary.ids)
        shard.forbid_replay_of_rounds()

        class Recording(Sampler):
            def sample(self, logits, tree, nodes):
                for local, (slot, depth) in zip(logits, locate_nodes(tree, nodes), strict=True):
                    key = tuple(state.sequences[slot].tokens), depth
                    seen.setdefault(key, torch.full([width], -torch.inf))[columns] = local
                return super().sample(logits, tree, nodes)

        return Recording(shard, vocabulary, state)


@contextmanager
def watched(target, target_ids=True, **options):
    """Yields a handle, and the `DraftLogits` of its drafter."""
    seen = DraftLogits(target_ids)
    with threaded(target, draft_sampler=seen.sampler, **options) as (engine, _):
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

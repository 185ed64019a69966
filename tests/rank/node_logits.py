"""The target's logits at every node of its trees, against plain decoding of each node's path."""

from collections import defaultdict

import torch

from dist_specdec.kernels.tree import NO_PARENT, SETTINGS
from dist_specdec.layers.sampler import Sampler
from dist_specdec.protocol import NO_DRAFT


class NodeLogits(defaultdict):
    """Each rank's logits, by all the tokens before them. Ranks fill it in if given `sampler`."""

    def __init__(self):
        super().__init__(dict)

    def sampler(self, shard, vocabulary, state):
        seen = self
        shard.forbid_replay_of_rounds()

        class Recording(Sampler):
            def sample(self, logits, tree, nodes):
                slots = tree.settings.numpy().view(SETTINGS)["slot"].ravel().tolist()
                texts = []
                for slot, token, parent in zip(
                    slots, tree.tokens.tolist(), tree.parents.tolist(), strict=True
                ):
                    is_root = parent == NO_PARENT
                    texts.append(
                        (*state.sequences[slot].tokens,) if is_root else (*texts[parent], token)
                    )
                for row, node in zip(logits, nodes.tolist(), strict=True):
                    if NO_DRAFT not in texts[node]:
                        seen[texts[node]][shard.group.rank] = row.clone()
                return super().sample(logits, tree, nodes)

        return Recording(shard, vocabulary, state)

    def take(self):
        """Whole rows for what was seen since the last call."""
        rows = {text: torch.cat([parts[r] for r in sorted(parts)]) for text, parts in self.items()}
        self.clear()
        return rows


def assert_plain_bits(found, plain_engine, plain_logits):
    """Each text of `found` is run with no drafts, up to its last token, by the plain engine."""
    plain_engine.generate_many([list(text) for text in found], max_tokens=1, chain=0)
    expected = plain_logits.take()
    assert [text for text, row in found.items() if not torch.equal(row, expected[text])] == []


def off_the_first_branch(results):
    """The rounds that accepted a draft and had one beside the accepted path."""
    rounds = (each for result in results for each in result.trace)
    return [r for r in rounds if r["accepted"] and len(set(r["parents"])) < len(r["parents"])]

"""A round's tokens as the sampling kernels see them: a tree of nodes for each sequence."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from dist_specdec.protocol import ROOT

if TYPE_CHECKING:
    from dist_specdec.kernels.search import Candidates

NO_PARENT = ROOT  # so that what reads the parents of drafts, such as `depths_of`, reads a tree's
NO_MASK = -1

# How to sample the token that follows a node. native/tree.h has the same struct.
SETTINGS = np.dtype(
    [
        ("stream", np.uint64),  # seeds the Gumbel noise of that position
        ("top_p", np.float64),  # 1 keeps all
        ("min_p", np.float64),  # 0 keeps all
        ("temperature", np.float32),  # 0 is greedy: no noise, and no token is dropped
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),  # 0 keeps all
        ("slot", np.int32),  # the sequence's row of the tallies and of the biases
        ("bans", np.int32),  # 1 if the tokens tallied as `BANNED` may not be sampled here
        ("mask", np.int32),  # a row of `DraftTree.masks`, or `NO_MASK`
        ("position", np.int32),  # the node's own, in its sequence
        ("biased", np.int32),  # 1 if the slot's row of the biases is added to the logits
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4

# The tallies are int32 `[slots, the target's vocabulary]`, and an entry is a sum of these. A slot's
# row is meaningful, and is read or written, only if its nodes have a penalty or `bans`.
IN_PROMPT = 1
BANNED = 2
IN_OUTPUT = 4  # once for each occurrence


class DraftTree(NamedTuple):
    """The nodes of one round, for all sequences, as int32 tensors on the device.

    A sequence's root is its newest committed token, and its other nodes are drafts. A chain is the
    tree in which each draft's parent is the node before it. A parent precedes its children.

    The drafter samples after a node in order to fill in its child, and the target samples after
    every node. Both use that node's `settings`, and so the same noise.
    """

    tokens: Tensor  # [nodes]; a draft is `NO_DRAFT` until, and unless, the drafter fills it in
    parents: Tensor  # [nodes]; `NO_PARENT` for a root
    settings: Tensor  # [nodes, SETTINGS_WORDS]
    masks: Tensor | None  # [masks, words]: bit `id % 32` of word `id // 32` allows a token
    truncates: bool  # whether any node with a temperature has top-k, top-p or min-p
    # These two are for the tree that a search grows, from which it selects the one to verify.
    candidates: "Candidates | None" = None
    level_rows: Tensor | None = None  # [nodes], if it branches: each one's row in a drafter's pass
    biased: bool = False  # whether any node is, so that the sampler needs the biases

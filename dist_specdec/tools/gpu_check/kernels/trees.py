"""Draft trees for checking the sampler: plain, random, and with noise that favours one token."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_specdec.kernels.tree import BANNED, IN_OUTPUT, NO_MASK, NO_PARENT, SETTINGS, DraftTree

Node = dict[str, Any]  # fields of `SETTINGS`; those left out are a greedy node's
_GREEDY: Node = {"top_p": 1, "repetition_penalty": 1, "mask": NO_MASK}
_NODES_A_SEQUENCE = 5
_MASKS = 3


def make_tree(
    nodes: Sequence[Node],
    tokens: Sequence[int] | None = None,
    parents: Sequence[int] | None = None,
    masks: Tensor | None = None,
) -> DraftTree:
    """A tree on the default device. Without `parents` every node is a root."""
    records = [
        tuple((_GREEDY | node).get(name, 0) for name in SETTINGS.names or ()) for node in nodes
    ]
    settings = np.array(records, SETTINGS)
    drops = (settings["top_k"] > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)
    return DraftTree(
        tokens=torch.tensor(tokens or [0] * len(nodes), dtype=torch.int32),
        parents=torch.tensor(parents or [NO_PARENT] * len(nodes), dtype=torch.int32),
        settings=torch.tensor(settings.view(np.int32).reshape(len(nodes), -1)),
        masks=masks,
        truncates=bool((drops & (settings["temperature"] > 0)).any()),
    )


def random_round(
    rng: random.Random, sequences: int, vocab: int, likely: Sequence[int], truncates: bool
) -> tuple[DraftTree, Tensor]:
    """A branching tree with every kind of setting, and its tallies.

    The drafts are among the `likely` ids, or missing, so that their penalties matter.
    """
    nodes: list[Node] = []
    tokens: list[int] = []
    parents: list[int] = []
    for slot in rng.sample(range(sequences), sequences):
        shared: Node = {"slot": slot}
        if rng.random() < 0.7:
            shared["repetition_penalty"] = rng.choice([1, 0.5, 1.8])
            shared["presence_penalty"] = rng.choice([0, -1, 1.5])
            shared["frequency_penalty"] = rng.choice([0, -0.7, 2])
        root = len(nodes)
        for node in range(root, root + _NODES_A_SEQUENCE):
            own = {
                "stream": rng.getrandbits(64),
                "temperature": rng.choice([0, 0.3, 1, 1, 4]),
                "bans": rng.random() < 0.3,
                "mask": rng.choice([NO_MASK, NO_MASK, rng.randrange(_MASKS)]),
            }
            if truncates:
                own["top_k"] = rng.choice([0, 0, 0, 1, 2, 12, vocab - 1, vocab + 5])
                own["top_p"] = rng.choice([1, 1, 0.9513, 0.6171, 1e-6])
                own["min_p"] = rng.choice([0, 0, 0, 0.05, 0.4, 1])
            nodes.append(shared | own)
            parent = NO_PARENT if node == root else rng.randrange(max(root, node - 2), node)
            siblings = {token for token, its in zip(tokens, parents, strict=True) if its == parent}
            unused = [] if node == root else [id_ for id_ in likely if id_ not in siblings]
            tokens.append(rng.choice([-1, *unused, *unused]) if unused else likely[0])
            parents.append(parent)
    numbers = np.random.default_rng(rng.getrandbits(32))
    masks = numbers.integers(-(2**31), 2**31, (_MASKS, -(-vocab // 32)), np.int32)
    tallies = numbers.integers(3 * IN_OUTPUT + BANNED, size=(sequences, vocab), dtype=np.int32)
    tallies *= numbers.random(tallies.shape) < 0.3
    return make_tree(nodes, tokens, parents, torch.tensor(masks)), torch.tensor(tallies)


def with_biases(tree: DraftTree, slots: int, vocab: int) -> tuple[DraftTree, Tensor]:
    """The tree with every slot but the first biased, and the biases. The first's row is garbage."""
    settings = tree.settings.cpu().numpy().copy().view(SETTINGS)
    settings["biased"] = settings["slot"] > 0
    biases = 4 * torch.randn(slots, vocab) * (torch.rand(slots, vocab) < 0.5)
    biases[0] = torch.nan
    return tree._replace(settings=torch.tensor(settings.view(np.int32)), biased=True), biases


def stream_that_favours(token: int) -> int:
    """The stream in which `token` has the greatest noise there is, by running SplitMix64 backward.

    Unless its chance is below 1e-10 or so, the token is then sampled if and only if it is kept.
    """

    def undo_shift(z: int, bits: int) -> int:
        return z ^ z >> bits ^ z >> 2 * bits

    z = undo_shift(2**64 - 1, 31) * pow(0x94D049BB133111EB, -1, 2**64) % 2**64
    z = undo_shift(z, 27) * pow(0xBF58476D1CE4E5B9, -1, 2**64) % 2**64
    return (undo_shift(z, 30) - (token + 1) * 0x9E3779B97F4A7C15) % 2**64

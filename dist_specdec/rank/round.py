"""One round of speculative decoding on one rank, for the whole batch: draft, verify, accept.

All of it is kernel calls on device tensors, with no value read on the host. So it can be recorded
once for each size, and is from then on one CUDA graph, or one call into C.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.taps import TapBuffer, TapWrites
from dist_specdec.drafters.interface import Drafter
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.rank.relay import Relay
from dist_specdec.rank.verifier import TargetTables, Verifier


class RoundTables(NamedTuple):
    """All that a round knows of its sequences. The `Runner` makes them on the host."""

    tree: DraftTree
    drafter: Any  # from `Drafter.prepare`; None if this rank has nothing to propose
    target: TargetTables | None  # None in the first half of a round, which only proposes
    taps: TapWrites | None  # None if this rank is to keep none
    # The rest is the same on every rank.
    chain: int  # the longest that the drafter proposes
    nodes_each: int  # the most that a sequence has
    has_taps: bool


@dataclass(frozen=True)
class Round:
    """The program of a round. A rank has a drafter, a verifier or both, and a relay to the rest."""

    kernels: Kernels
    drafter: Drafter | None
    verifier: Verifier | None
    relay: Relay
    taps: TapBuffer | None
    tallies: Tensor
    waited: np.ndarray  # `Group.seconds`

    def __call__(self, tables: RoundTables) -> Tensor:
        """Run it. `read_report` reads the result."""
        tree = tables.tree
        began = self.kernels.read_clock(self.waited)

        # Draft. The drafter catches up on the last round's tokens, and fills in the tree.
        if self.drafter and tables.drafter is not None:
            self.drafter.propose(tables.drafter, tree)
        if tables.chain:
            self.relay.share_drafts(tree)
        drafted = self.kernels.read_clock(self.waited)
        if tables.target is None:
            return self._report(began, drafted, tree.tokens)

        # Verify. One pass of the target reads every node, and chooses its own token after each.
        chosen = taps = None
        if self.verifier:
            chosen, taps = self.verifier.verify(tables.target, tree)

        # Keep the target's states, from which the drafter will start the next round.
        if tables.has_taps:
            taps = self.relay.share_taps(taps, rows=len(tables.target.batch))
            if self.taps and tables.taps:
                self.taps.put(tables.taps, taps)
        if not len(tree.tokens):  # only chunks of prompts, which sample nothing
            return self._report(began, drafted)

        # Accept the drafts that equal the target's tokens, and count those for the penalties. The
        # driver finds the same ones, applies its stop rules, and sends the lengths that follow.
        chosen = self.relay.share_chosen(chosen, tree)
        self.kernels.sampling.accept(tree, chosen, self.tallies)
        return self._report(began, drafted, tree.tokens, chosen)

    def _report(self, *parts: Tensor) -> Tensor:
        """The int32 parts end to end, so that the host reads them in one copy."""
        rows = [part.view(torch.float32)[None] for part in parts if len(part)]
        return self.kernels.concat(rows)[0].view(torch.int32)


class Report(NamedTuple):
    """What a round left for the host."""

    began: list[int]  # these two are readings of `Kernels.read_clock`
    drafted: list[int]
    tokens: list[int]  # by node
    chosen: list[int]  # by node; empty if the round did not verify


def read_report(words: list[int], nodes: int) -> Report:
    """Cut a `Round`'s result into its parts, given the nodes of its tree."""
    return Report(words[:2], words[2:4], words[4 : 4 + nodes], words[4 + nodes :])

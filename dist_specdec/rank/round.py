"""One round of speculative decoding on one rank, for the whole batch: draft, verify, accept.

All of it is kernel calls on device tensors, with no value read on the host. So it can be recorded
once for each size, and is from then on one CUDA graph, or one call into C.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.taps import TapBuffer, TapWrites
from dist_specdec.confidence import CHOICES
from dist_specdec.drafters.interface import Drafter
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.rank.relay import Relay
from dist_specdec.rank.selection import SelectionTables, select
from dist_specdec.rank.verifier import TargetTables, Verifier


class RoundTables(NamedTuple):
    """All that a round knows of its sequences. The `Runner` makes them on the host."""

    tree: DraftTree
    drafter: Any  # from `Drafter.prepare`; None if this rank has nothing to propose
    selection: SelectionTables | None  # None unless the round searches and verifies
    target: TargetTables | None  # None in the first half of a round, which only proposes
    taps: TapWrites | None  # None if this rank is to keep none
    # The rest is the same on every rank.
    chain: int  # the longest that the drafter proposes
    width: int  # the most that it proposes at one depth
    nodes_each: int  # the most that a sequence has
    trees: int  # the sequences that sample, with padding, if their drafts may branch; or else 0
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
        kernels, tree, target = self.kernels, tables.tree, tables.target
        began = kernels.read_clock(self.waited)

        # Draft. The drafter catches up on the last round's tokens, and fills in the tree.
        if self.drafter and tables.drafter is not None:
            self.drafter.propose(tables.drafter, tree)
        if tables.chain:
            self.relay.share_drafts(tree)
        report = [began, kernels.read_clock(self.waited), tree.tokens]
        if tree.candidates:
            report += tree.parents, *tree.candidates
        if target is None:
            return self._joined(report)

        # Select. Of a search's candidates, the likeliest of the whole batch get the pass's rows.
        if tables.selection:
            tree = select(kernels, tables.selection, tree)
            report += tree.tokens, tree.parents

        # Verify. One pass of the target reads every node, and chooses its own token after each.
        chosen = taps = paths = None
        if self.verifier:
            chosen, taps = self.verifier.verify(target, tree)

        # Accept the drafts that equal the target's tokens, and count those for the penalties. The
        # driver finds the same ones, applies its stop rules, and sends the lengths that follow.
        if len(tree.tokens):  # chunks of prompts sample nothing
            chosen = self.relay.share_chosen(chosen, tree)
            kernels.sampling.accept(tree, chosen, self.tallies)
            report.append(chosen)
            if tables.trees:
                paths = kernels.search.accepted_paths(tree, chosen, target.node_rows, tables.trees)

        # Keep the accepted rows' KV, and their states, from which the drafter will start again.
        if self.verifier and paths is not None:
            self.verifier.keep_paths(target.batch, paths)
        if tables.has_taps:
            taps = self.relay.share_taps(taps, rows=len(target.batch))
            if self.taps and tables.taps:
                self.taps.put(tables.taps, taps, paths)
        return self._joined(report)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """The int32 parts end to end, so that the host reads them in one copy."""
        rows = [part.view(torch.float32).view(1, -1) for part in parts if len(part)]
        return self.kernels.concat(rows)[0].view(torch.int32)


class Grown(NamedTuple):
    """The tree as the drafter left it, by node. Without a search the last two are empty."""

    tokens: np.ndarray
    parents: np.ndarray
    chances: np.ndarray
    choices: np.ndarray


class Report(NamedTuple):
    """What a round left for the host."""

    began: list[int]  # these two are readings of `Kernels.read_clock`
    drafted: list[int]
    grown: Grown
    tokens: list[int]  # these three are by node of the verified tree, if the round verified
    parents: list[int]
    chosen: list[int]


def read_report(words: np.ndarray, tables: RoundTables) -> Report:
    """Cut the result of a `Round` with these tables into its parts."""
    nodes = len(tables.tree.tokens)
    searched = nodes if tables.tree.candidates else 0
    selected = tables.selection.nodes if tables.selection else 0
    sizes = 2, 2, nodes, searched, searched, searched * 2 * CHOICES, selected, selected
    parts = (words[start:end] for start, end in pairwise([0, *accumulate(sizes), len(words)]))
    began, drafted, tokens, parents, chances, choices, *selection, chosen = parts
    if not searched:
        parents = tables.tree.parents.numpy()
    grown = Grown(tokens, parents, chances.view(np.float32), choices.reshape(-1, 2 * CHOICES))
    if selected:
        tokens, parents = selection
    return Report(
        began.tolist(), drafted.tolist(), grown, tokens.tolist(), parents.tolist(), chosen.tolist()
    )

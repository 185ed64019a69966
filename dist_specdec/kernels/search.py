"""The `SearchKernels` interface: growing candidate drafts, and choosing which of them to verify.

The search is a beam search followed by a best-first selection, as in EAGLE-2. The candidates are a
`DraftTree` whose nodes have fixed places: a sequence's root, and then so many for each depth. A
node's *chance* is the estimated probability that it is accepted, and with it all its ancestors. No
child has a better chance than its parent, so a sequence's likeliest nodes always form a tree.

Nothing here can change the output, since the target verifies whatever is chosen. But every rank
runs the search and must find the same tree, so a backend's results may not depend on the machine.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree

# A smaller chance counts as 0. So none is subnormal, which some machines would flush and some not.
LEAST_CHANCE = 1e-30

# One sequence's step from one depth to the next. Parents and children each number up to `CHOICES`.
FORK = np.dtype(
    [
        ("first_parent", np.int32),
        ("parents", np.int32),
        ("first_child", np.int32),
        ("children", np.int32),  # 0 in a row that pads the table
        ("sharpness", np.float32),  # these three are a `Calibration`'s
        ("miss", np.float32),
        ("crowding", np.float32),
    ]
)
FORK_WORDS = FORK.itemsize // 4


class Quota(NamedTuple):
    """One sequence's candidates, and how many may be verified: a row of an int32 table.

    The root is followed by the `grown` nodes, and those by a chain of `given` ones.
    """

    root: int
    grown: int  # up to `MAX_CHAIN` x `CHOICES`
    given: int  # up to `MAX_CHAIN`
    least: int  # drafts that it gets whatever their chances
    most: int  # up to `MAX_TREE`, and no more than `grown + given`


class Candidates(NamedTuple):
    """What a search knows of each node of its `DraftTree`. Both are int32, as all tables are."""

    chances: Tensor  # [nodes]: the bits of fp32 values; 1 for a root, and 0 for a `NO_DRAFT`
    choices: Tensor  # [nodes, 2 x CHOICES]: what `SamplingKernels.best` gave after the node


class SearchKernels(ABC):
    """A backend's tree search, reached as `Kernels.search`. Its calls can be recorded."""

    @abstractmethod
    def extend(self, tree: DraftTree, candidates: Candidates, forks: Tensor) -> None:
        """Fill in each fork's children: their tokens, parents and chances.

        `forks` is `[sequences, FORK_WORDS]`. Each choice of each parent has that parent's chance
        times its own `Calibration.chances`. The best of those become the children, best first, and
        ties go to the earlier parent and then the earlier choice. A chance below `LEAST_CHANCE` is
        0, and such a child has the token `NO_DRAFT` and the first parent. A parent whose chance is
        0 may have anything for its choices, and a NaN among the scores counts as -inf.
        """

    @abstractmethod
    def select(
        self, tree: DraftTree, candidates: Candidates, quotas: Tensor, budget: Tensor, nodes: int
    ) -> tuple[Tensor, Tensor]:
        """The tree to verify, as two int32 `[nodes]`: each node's candidate, and its new parent.

        First each sequence's given chain is grafted on, in place: see `best_first.graft`. Then the
        batch shares `budget[0]` drafts: see `best_first.share`. That is at least the sum of the
        `quotas`' least, and at most the sum of their most.

        Sequences come in the order of `quotas`, each as its root and then its drafts, likeliest
        first. Any nodes left over are roots, whose candidate is the last one. The quotas that pad
        a table are such roots too, with no drafts, and need not fit in `nodes`.
        """

    @abstractmethod
    def place_nodes(
        self,
        batch: Batch,
        tree: DraftTree,
        nodes: Tensor | None,
        rows: Tensor | None,
        lookahead: int,
    ) -> None:
        """Write every field of those `rows` of a branching `batch` that read these `nodes`.

        None stands for 0, 1, and so on, and a negative row is skipped. A row's anchor is its
        root's position, less `lookahead` but at least 0. Its position is past the anchor by its
        node's depth, and its place by as far as that node is past the root in the tree. Path
        entries past the node's depth are 0.
        """

    @abstractmethod
    def accepted_paths(
        self, tree: DraftTree, chosen: Tensor, rows: Tensor | None, sequences: int
    ) -> Tensor:
        """The root and the accepted drafts of the first so many sequences, by depth.

        The result is int32 `[sequences, 1 + MAX_CHAIN]`, with -1 past a path's end. It has each
        node's entry of `rows`, or without those its number. A sequence's nodes are adjacent. For
        `chosen` and for which drafts are accepted, see `SamplingKernels.accept`.
        """

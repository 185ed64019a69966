"""`SearchKernels` over search.c. Arguments come in the order of its structs."""

import torch
from torch import Tensor

from dist_specdec.config.options import MAX_CHAIN, MAX_TREE
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.search import Candidates, SearchKernels
from dist_specdec.kernels.tree import DraftTree

_THREADED_ITEMS = 64  # on fewer sequences or rows, a second thread does not pay
_KEY_FLOATS = 2  # a sort key is an int64


class NativeSearch(SearchKernels):
    """The tree search in C. A sequence is one thread's work, so their number does not show."""

    def __init__(self, call: Caller) -> None:
        self._call = call

    def extend(self, tree: DraftTree, candidates: Candidates, forks: Tensor) -> None:
        grown = tree.tokens, tree.parents, candidates.chances, candidates.choices
        self._call("extend_forks", *grown, forks, len(forks), parts=self._parts(len(forks)))

    def select(
        self, tree: DraftTree, candidates: Candidates, quotas: Tensor, budget: Tensor, nodes: int
    ) -> tuple[Tensor, Tensor]:
        sequences = len(quotas)
        ranked = self._call.empty(sequences, MAX_TREE * _KEY_FLOATS)
        ranking = tree.tokens, tree.parents, candidates.chances, quotas, ranked, sequences
        self._call("rank_drafts", *ranking, parts=self._parts(sequences))
        origins = torch.empty(nodes, dtype=torch.int32)
        parents = torch.empty(nodes, dtype=torch.int32)
        scratch = self._call.empty(*ranked.shape)
        sharing = origins, parents, scratch, budget, nodes, len(tree.tokens) - 1
        self._call("share_budget", *ranking, *sharing, parts=1)
        return origins, parents

    def place_nodes(
        self,
        batch: Batch,
        tree: DraftTree,
        nodes: Tensor | None,
        rows: Tensor | None,
        lookahead: int,
    ) -> None:
        assert batch.branches
        count = len(tree.tokens if nodes is None else nodes)
        tables = batch.data.data_ptr(), tree.tokens, tree.parents, tree.settings, nodes, rows
        layout = count, batch.data.stride(0), lookahead
        self._call("place_nodes", *tables, *layout, parts=self._parts(count))

    def accepted_paths(
        self, tree: DraftTree, chosen: Tensor, rows: Tensor | None, sequences: int
    ) -> Tensor:
        paths = torch.empty(sequences, 1 + MAX_CHAIN, dtype=torch.int32)
        tables = paths, tree.tokens, tree.parents, chosen, rows
        self._call("accepted_paths", *tables, len(tree.tokens), sequences, parts=1)
        return paths

    def _parts(self, items: int) -> int:
        """How many parts to cut the work on so many sequences or rows into."""
        return 1 if items < _THREADED_ITEMS else self._call.threads

"""`SearchKernels` over the Triton kernels of growing.py, selecting.py and paths.py."""

import torch
from torch import Tensor

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.search import Candidates, SearchKernels
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.kernels.triton import growing, paths, selecting
from dist_specdec.kernels.triton.launching import Launch


class TritonSearch(SearchKernels):
    """The tree search in Triton: two launches to select, and one for each other step."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def extend(self, tree: DraftTree, candidates: Candidates, forks: Tensor) -> None:
        self._launch(
            growing.extend_forks,
            (len(forks),),
            *(tree.tokens, tree.parents, candidates.chances, candidates.choices, forks),
            num_warps=1,
            enable_fp_fusion=False,  # or the compiler would choose how the chances round
        )

    def select(
        self, tree: DraftTree, candidates: Candidates, quotas: Tensor, budget: Tensor, nodes: int
    ) -> tuple[Tensor, Tensor]:
        sequences = len(quotas)
        ranked = quotas.new_empty(sequences, selecting.PLACES.value)
        ranking = ranked, torch.empty_like(ranked), quotas.new_empty(len(tree.tokens))
        grown = tree.tokens, tree.parents, candidates.chances
        self._launch(selecting.rank_drafts, (sequences,), *ranking, *grown, quotas)
        chosen = quotas.new_empty(nodes), quotas.new_empty(nodes)
        tables = tree.parents, quotas, budget
        sizes = sequences, nodes, len(tree.tokens) - 1
        self._launch(selecting.share_budget, (1,), *chosen, *ranking, *tables, *sizes, num_warps=8)
        return chosen

    def place_nodes(
        self,
        batch: Batch,
        tree: DraftTree,
        nodes: Tensor | None,
        rows: Tensor | None,
        lookahead: int,
    ) -> None:
        assert batch.branches
        self._launch(
            paths.place_nodes,
            (len(tree.tokens if nodes is None else nodes),),
            *(batch.tokens, batch.positions, batch.slots, batch.horizons, batch.anchors),
            *(batch.places, batch.paths, batch.paths.stride(0)),
            *(tree.tokens, tree.parents, tree.settings, nodes, rows, lookahead),
            num_warps=1,
        )

    def accepted_paths(
        self, tree: DraftTree, chosen: Tensor, rows: Tensor | None, sequences: int
    ) -> Tensor:
        accepted = chosen.new_empty(sequences, 1 + MAX_CHAIN)
        tables = tree.tokens, tree.parents, chosen, rows
        self._launch(paths.accepted_paths, (sequences,), accepted, *tables, len(tree.tokens))
        return accepted

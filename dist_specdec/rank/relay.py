"""What passes between the drafter's ranks and the target's in a round, where they differ."""

import torch
from torch import Tensor

from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.parallel.group import Group


class Relay:
    """Broadcasts to all ranks what only one model's have. A rank that lacks a value passes None."""

    def __init__(self, plan: Plan, kernels: Kernels, world: Group) -> None:
        placement = plan.placement
        self._kernels = kernels
        self._world = world
        self._drafter = placement.draft[0] if placement.draft else 0
        self._all_draft = placement.draft == placement.world
        self._all_verify = placement.target == placement.world
        width = len(plan.draft.taps) * plan.target.shape.hidden if plan.draft else 0
        self._no_taps = torch.empty(0, width, dtype=torch.float32, device=kernels.device)

    def from_drafter(self, values: Tensor) -> Tensor:
        """The drafter's `values`. A rank without it passes a buffer like them."""
        if self._all_draft:
            return values
        return self._kernels.broadcast(values, self._world, self._drafter)

    def share_drafts(self, tree: DraftTree) -> None:
        """Give every rank's tree the drafts, and all that a search found."""
        searched = (tree.parents, *tree.candidates) if tree.candidates else ()
        for table in tree.tokens, *searched:
            if (shared := self.from_drafter(table)) is not table:
                self._kernels.copy_rows(table, shared)

    def share_taps(self, taps: Tensor | None, rows: int) -> Tensor:
        """The taps of the target's pass, `[rows, taps x hidden]`."""
        return self._from_target(taps, self._no_taps, rows)

    def share_chosen(self, chosen: Tensor | None, tree: DraftTree) -> Tensor:
        """The target's token after each node."""
        return self._from_target(chosen, tree.tokens, len(tree.tokens))

    def _from_target(self, values: Tensor | None, like: Tensor, rows: int) -> Tensor:
        if values is None:
            values = self._kernels.empty_like(like, rows)
        return values if self._all_verify else self._kernels.broadcast(values, self._world, 0)

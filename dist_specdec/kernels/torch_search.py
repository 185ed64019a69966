"""The tree search on the host: the reference for the other two backends, written to be read."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES, Calibration
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import Batch, branching_row
from dist_specdec.kernels.best_first import graft, share
from dist_specdec.kernels.search import FORK, LEAST_CHANCE, Candidates, Quota, SearchKernels
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import NO_PARENT, SETTINGS, DraftTree
from dist_specdec.protocol import NO_DRAFT


class _Offer(NamedTuple):
    """A parent's choice, which may become a child."""

    chance: float
    token: int
    parent: int


class TorchSearch(SearchKernels):
    """`SearchKernels` in plain Python, which reads its tensors back from the device."""

    def extend(self, tree: DraftTree, candidates: Candidates, forks: Tensor) -> None:
        chances = candidates.chances.view(torch.float32)
        for fork in forks.cpu().numpy().view(FORK)[:, 0].tolist():
            first_parent, parents, first_child, children, *weights = fork
            offers = [
                offer
                for parent in range(first_parent, first_parent + parents)
                for offer in _offers(candidates, parent, Calibration(*weights))
            ]
            offers.sort(key=lambda offer: -offer.chance)
            offers += [_Offer(0.0, NO_DRAFT, first_parent)] * children
            for child, offer in enumerate(offers[:children], first_child):
                chances[child], tree.tokens[child], tree.parents[child] = offer

    def select(
        self, tree: DraftTree, candidates: Candidates, quotas: Tensor, budget: Tensor, nodes: int
    ) -> tuple[Tensor, Tensor]:
        tensors = tree.tokens, tree.parents, candidates.chances.view(torch.float32)
        tokens, parents, chances = (tensor.tolist() for tensor in tensors)
        sequences = [Quota(*row) for row in quotas.tolist()]
        for quota in sequences:
            graft(tokens, parents, chances, quota)
        for tensor, values in zip(tensors, (tokens, parents, chances), strict=True):
            tensor.copy_(tensor.new_tensor(values))

        origins: list[int] = []
        new_parents: list[int] = []
        for quota, drafts in zip(sequences, share(chances, sequences, int(budget)), strict=True):
            numbers = {node: new for new, node in enumerate([quota.root, *drafts], len(origins))}
            origins += numbers
            new_parents += [NO_PARENT, *(numbers[parents[draft]] for draft in drafts)]
        left_over = nodes - len(origins)
        origins += [len(tokens) - 1] * left_over
        new_parents += [NO_PARENT] * left_over
        return upload(origins[:nodes], budget.device), upload(new_parents[:nodes], budget.device)

    def place_nodes(
        self,
        batch: Batch,
        tree: DraftTree,
        nodes: Tensor | None,
        rows: Tensor | None,
        lookahead: int,
    ) -> None:
        tokens, parents = tree.tokens.tolist(), tree.parents.tolist()
        settings = tree.settings.cpu().numpy().view(SETTINGS)[:, 0]
        read = range(len(tokens)) if nodes is None else nodes.tolist()
        for node, row in zip(
            read, range(len(read)) if rows is None else rows.tolist(), strict=True
        ):
            if row < 0:
                continue
            root, *drafts = _from_root(node, parents)
            anchor = max(0, int(settings[root]["position"]) - lookahead)
            path = [anchor + draft - root for draft in drafts]
            fields = branching_row(tokens[node], int(settings[root]["slot"]), anchor, path)
            batch.data[:, row] = upload(fields, batch.data.device)

    def accepted_paths(
        self, tree: DraftTree, chosen: Tensor, rows: Tensor | None, sequences: int
    ) -> Tensor:
        tokens, after = tree.tokens.tolist(), chosen.tolist()
        paths: list[list[int]] = []
        for node, parent in enumerate(tree.parents.tolist()):
            if parent == NO_PARENT:
                paths.append([node])
            elif parent == paths[-1][-1] and tokens[node] == after[parent]:
                paths[-1].append(node)
        names = range(len(tokens)) if rows is None else rows.tolist()
        paths += [[]] * (sequences - len(paths))
        padded = [
            [names[node] for node in path] + [-1] * (1 + MAX_CHAIN - len(path))
            for path in paths[:sequences]
        ]
        return upload(padded, chosen.device)


def _offers(candidates: Candidates, parent: int, calibration: Calibration) -> list[_Offer]:
    """Those of a parent's choices that have a chance."""
    inherited = candidates.chances.view(torch.float32)[parent].item()
    if not inherited:
        return []
    ids, bits = candidates.choices[parent].split(CHOICES)
    scores = bits.view(torch.float32)
    scores = scores.masked_fill(scores.isnan(), -torch.inf).minimum(scores[0])
    own = calibration.chances(scores.tolist())
    return [
        _Offer(inherited * chance, token, parent)
        for token, chance in zip(ids.tolist(), own, strict=True)
        if inherited * chance >= LEAST_CHANCE
    ]


def _from_root(node: int, parents: list[int]) -> list[int]:
    """The node's ancestors, root first, and then the node."""
    path = [node]
    while parents[path[0]] != NO_PARENT:
        path.insert(0, parents[path[0]])
    return path

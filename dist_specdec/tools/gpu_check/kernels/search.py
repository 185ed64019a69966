"""Checks of the tree search's kernels against the host's reference, on random searches."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES, Calibration
from dist_specdec.config.options import MAX_TREE
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.search import FORK, FORK_WORDS, Candidates, Quota
from dist_specdec.kernels.torch_search import TorchSearch
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import NO_PARENT, DraftTree
from dist_specdec.protocol import NO_DRAFT
from dist_specdec.tools.gpu_check.kernels.comparison import expect_close, expect_same
from dist_specdec.tools.gpu_check.kernels.trees import Node, make_tree

_VOCAB = CHOICES + 2  # so small that given drafts are often in the grown tree
_FILLERS = 2  # rows that pad each table
_CHANCE_ERROR = 2e-5  # relative: fp32 rounds an exponent of up to 69 to within 4e-6
_REFERENCE = TorchSearch()
_HOST = torch.device("cpu")


class Search(NamedTuple):
    """A search before its first step, on the host. Every node's choices are there already."""

    tree: DraftTree
    candidates: Candidates
    forks: list[Tensor]  # a table for each depth
    quotas: list[Quota]  # with fillers at the end


def random_search(rng: random.Random, sequences: int, depth: int) -> Search:
    """Sequences of all widths and of up to `depth`. The first is as large as that allows."""
    nodes: list[Node] = []
    tokens: list[int] = []
    parents: list[int] = []
    chances: list[float] = []
    forks: list[list[tuple[float, ...]]] = [[] for _ in range(depth)]
    quotas = []
    for slot in range(sequences):
        root = len(tokens)
        widths = [rng.randint(1, CHOICES) for _ in range(rng.randint(0, depth))]
        given = rng.choice([0, rng.randint(1, depth)])
        if slot == 0:
            widths, given = [CHOICES] * depth, depth
        calibration = Calibration(rng.uniform(0.5, 2), rng.uniform(-3, 1), rng.uniform(0, 0.4))
        above = range(root, root + 1)
        for table, width in zip(forks, widths, strict=False):
            table.append((above.start, len(above), above.stop, width, *calibration))
            above = range(above.stop, above.stop + width)
        grown = sum(widths)
        drafts = rng.choices([NO_DRAFT, *range(_VOCAB)], k=given)
        tokens += [rng.randrange(_VOCAB), *[NO_DRAFT] * grown, *drafts]
        parents += [NO_PARENT, *[root] * (grown + given)]
        chances += [1, *[0] * grown, *_given_chances(rng, given)]
        root_settings = {"slot": slot, "position": rng.choice([0, 1, 700])}
        nodes += [root_settings, *[{"slot": slot}] * (grown + given)]
        most = min(MAX_TREE, grown + given)
        most = rng.randint(0, most) if slot else most
        quotas.append(Quota(root, grown, given, rng.choice([0, rng.randint(0, most)]), most))
    quotas += [Quota(len(tokens), 0, 0, 0, 0)] * _FILLERS
    with _HOST:
        tree = make_tree([*nodes, {}], [*tokens, 0], [*parents, NO_PARENT])
        choices = torch.stack([_random_choices(rng) for _ in tree.tokens])
        candidates = Candidates(_bits([*chances, 1]), choices)
        padded = [np.array(table + [(0,) * FORK_WORDS] * _FILLERS, FORK) for table in forks]
        tables = [torch.tensor(table.view(np.int32).reshape(len(table), -1)) for table in padded]
    return Search(tree, candidates, tables, quotas)


def _bits(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(torch.int32)


def _given_chances(rng: random.Random, count: int) -> list[float]:
    """Falling chances, which tie between sequences. One chain in a few has a faulty one."""
    rate = rng.choice([1, 0.9, 0.5])
    chances = [rate**depth for depth in range(1, count + 1)]
    if chances and rng.random() < 0.2:
        chances[rng.randrange(count)] = rng.choice([2, -1, math.nan])
    return chances


def _random_choices(rng: random.Random) -> Tensor:
    """A row of `SamplingKernels.best`'s result: mostly usual, but also tied, short or faulty.

    Chances tie exactly or not at all, since the reference rounds otherwise than a kernel does.
    """
    scores = sorted((rng.gauss(0, 2) for _ in range(CHOICES)), reverse=True)
    if rng.random() < 0.3:
        scores[2] = scores[1]
    if rng.random() < 0.3:
        scores[3:] = [score - 30 * place for place, score in enumerate(scores[3:], 1)]
    if rng.random() < 0.15:
        first_dropped = rng.randrange(CHOICES)
        scores[first_dropped:] = [-math.inf] * (CHOICES - first_dropped)
    ids = rng.sample(range(_VOCAB), CHOICES)
    ids = [id_ if score > -math.inf else NO_DRAFT for id_, score in zip(ids, scores, strict=True)]
    if rng.random() < 0.1 and NO_DRAFT not in ids:
        scores[rng.randrange(CHOICES)] = rng.choice([math.nan, math.inf])
    return torch.cat([torch.tensor(ids, dtype=torch.int32), _bits(scores)])


def copied(search: Search, device: torch.device) -> tuple[DraftTree, Candidates]:
    """A copy of all that the kernels write."""
    tokens, parents, settings, chances, choices = (
        tensor.to(device, copy=True) for tensor in (*search.tree[:3], *search.candidates)
    )
    return DraftTree(tokens, parents, settings, None, False), Candidates(chances, choices)


def budgets(quotas: list[Quota]) -> Iterator[int]:
    """The least and the greatest budget that the quotas allow, and one between."""
    least = sum(quota.least for quota in quotas)
    most = sum(quota.most for quota in quotas)
    yield from (least, most, (2 * least + most) // 3)


def whole_search(kernels: Kernels, sequences: int, depth: int) -> None:
    """Check each step of a search. Every step starts from the reference's result of the last."""
    rng = random.Random(sequences)
    search = random_search(rng, sequences, depth)
    for forks in search.forks:
        _extending(kernels, search, forks)
    for budget in budgets(search.quotas):
        verified = _selecting(kernels, search, budget, sequences + budget + rng.choice([0, 1, 5]))
    _placing(kernels, verified, rng)
    _accepting(kernels, verified, sequences, rng)


def sharing(kernels: Kernels, sequences: int) -> None:
    """Check `select` alone, on a batch in which many chances tie."""
    search = random_search(random.Random(sequences), sequences, 1)
    _REFERENCE.extend(search.tree, search.candidates, search.forks[0])
    chances = search.candidates.chances.view(torch.float32)
    chances.copy_((2 * chances).ceil() / 2)
    *_, budget = budgets(search.quotas)
    _selecting(kernels, search, budget, sequences + budget)


def _extending(kernels: Kernels, search: Search, forks: Tensor) -> None:
    tree, candidates = copied(search, kernels.device)
    candidates.choices[tree.tokens == NO_DRAFT] = 0x7F7F7F7F  # garbage that must not be used
    kernels.search.extend(tree, candidates, forks.to(kernels.device))
    _REFERENCE.extend(search.tree, search.candidates, forks)
    expect_same(tree.tokens.cpu(), search.tree.tokens, "among the grown tokens")
    expect_same(tree.parents.cpu(), search.tree.parents, "among the grown parents")
    found, exact = (
        each.chances.cpu().view(torch.float32).nan_to_num(-1)  # a given chance may be NaN
        for each in (candidates, search.candidates)
    )
    expect_close(found, exact, 0, _CHANCE_ERROR)


def _selecting(kernels: Kernels, search: Search, budget: int, nodes: int) -> DraftTree:
    """Check `select`, and return the tree that it chooses."""
    results = []
    for backend, device in (kernels.search, kernels.device), (_REFERENCE, _HOST):
        tree, candidates = copied(search, device)
        tables = upload(search.quotas, device), upload([budget], device)
        origins, parents = backend.select(tree, candidates, *tables, nodes)
        results.append([origins, parents, tree.tokens, tree.parents, candidates.chances])
    names = "origins", "new parents", "grafted tokens", "grafted parents", "grafted chances"
    for name, found, exact in zip(names, *results, strict=True):
        expect_same(found.cpu(), exact, f"among the {name}, with a budget of {budget}")
    return DraftTree(tree.tokens[origins], parents, tree.settings[origins], None, False)


def _to(device: torch.device, tree: DraftTree) -> DraftTree:
    tokens, parents, settings = (tensor.to(device) for tensor in tree[:3])
    return DraftTree(tokens, parents, settings, None, False)


def _table(values: list[int] | None, device: torch.device) -> Tensor | None:
    return None if values is None else upload(values, device)


def _placing(kernels: Kernels, tree: DraftTree, rng: random.Random) -> None:
    count = len(tree.tokens)
    shuffled = rng.sample(range(count), count)
    scattered = [rng.choice([row, row, -1]) for row in rng.sample(range(count + 2), count)]
    for lookahead, (nodes, rows) in enumerate([(None, scattered), (shuffled, None)]):
        results = []
        for backend, device in (kernels.search, kernels.device), (_REFERENCE, _HOST):
            data = torch.full((BRANCHING_FIELDS, count + 5), -7, dtype=torch.int32, device=device)
            lists = _table(nodes, device), _table(rows, device)
            backend.place_nodes(Batch(data[:, 3:]), _to(device, tree), *lists, lookahead)
            results.append(data.cpu())
        expect_same(results[0], results[1], "among the placed rows")


def _accepting(kernels: Kernels, tree: DraftTree, sequences: int, rng: random.Random) -> None:
    """The target mostly chooses a node's likeliest child, so that paths are long."""
    tokens, parents = tree.tokens.tolist(), tree.parents.tolist()
    chosen = [_VOCAB] * len(tokens)
    for token, parent in zip(tokens, parents, strict=True):
        drafted = parent != NO_PARENT and token != NO_DRAFT
        if drafted and (chosen[parent] == _VOCAB or rng.random() < 0.1):
            chosen[parent] = token
    shuffled = rng.sample(range(len(tokens)), len(tokens))
    for rows, count in (None, sequences + _FILLERS), (shuffled, max(1, sequences - 1)):
        results = []
        for backend, device in (kernels.search, kernels.device), (_REFERENCE, _HOST):
            after = upload(chosen, device)
            paths = backend.accepted_paths(_to(device, tree), after, _table(rows, device), count)
            results.append(paths.cpu())
        expect_same(results[0], results[1], "among the accepted paths")

"""The tree search: the reference against brute force, and the native kernels against that."""

import math
import random
from itertools import combinations

import numpy as np
import pytest
import torch

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.search import FORK, Candidates, Quota
from dist_specdec.kernels.tree import NO_PARENT
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import NO_DRAFT
from dist_specdec.tools.gpu_check.kernels import search as checks
from dist_specdec.tools.gpu_check.kernels.trees import make_tree
from tests.kernels.test_kernels import NATIVE, make
from tests.kernels.test_sampling import one_thread  # noqa: F401

BACKENDS = [*NATIVE, "torch"]
CPU = torch.device("cpu")


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def bits(values):
    return torch.tensor(values, dtype=torch.float32).view(torch.int32)


def searched(kernels, search, budget):
    """The grown and grafted candidates' tokens, parents and chances, and what `select` gives."""
    tree, candidates = checks.copied(search, CPU)
    for forks in search.forks:
        kernels.search.extend(tree, candidates, forks)
    nodes = len(search.quotas) + budget
    selected = kernels.search.select(tree, candidates, ints(search.quotas), ints([budget]), nodes)
    chances = candidates.chances.view(torch.float32)
    return [tensor.tolist() for tensor in (tree.tokens, tree.parents, chances, *selected)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_children_are_the_likeliest_choices_and_ties_go_to_the_earlier(backend):
    """Nodes 1 and 2 are equally likely, and "none of these" weighs as much as the best choice."""
    tree = make_tree([{}] * 11, [9, 1, 2, NO_DRAFT, *[0] * 7], [NO_PARENT, *[0] * 10])
    dropped = [-math.inf] * CHOICES
    scores = [dropped, [3, 3 - math.log(2), *dropped[2:]], [5, 5, 5, *dropped[3:]], [math.nan] * 8]
    ids = ints([[10 * node + choice for choice in range(CHOICES)] for node in range(4)])
    candidates = Candidates(bits([1, 0.5, 0.5, *[0] * 8]), torch.cat([ids, bits(scores)], 1))
    fork = torch.from_numpy(np.array([(1, 3, 4, 7, 1, 0, 0)], FORK).view(np.int32))
    make(backend).search.extend(tree, candidates, fork[None])
    assert tree.tokens[4:].tolist() == [10, 20, 21, 22, 11, NO_DRAFT, NO_DRAFT]
    assert tree.parents[4:].tolist() == [1, 2, 2, 2, 1, 1, 1]
    chances = candidates.chances.view(torch.float32)[4:].tolist()
    assert chances == pytest.approx([0.2, 0.125, 0.125, 0.125, 0.1, 0, 0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_given_chain_joins_the_grown_tree_as_far_as_they_agree(backend):
    """The grown tree is 5, and 6 - 7. The given chain is 6 - 7 - 8."""
    tree = make_tree([{}] * 8, [0, 5, 6, 7, 6, 7, 8, 0], [NO_PARENT, 0, 0, 2, 0, 0, 0, NO_PARENT])
    candidates = Candidates(bits([1, 0.5, 0.25, 0.25, 0.75, 0.125, 0.125, 1]), ints([]))
    quotas = ints([Quota(root=0, grown=3, given=3, least=0, most=6)])
    origins, parents = make(backend).search.select(tree, candidates, quotas, ints([4]), 6)
    assert tree.tokens.tolist() == [0, 5, 6, 7, NO_DRAFT, NO_DRAFT, 8, 0]
    assert origins.tolist() == [0, 2, 1, 3, 6, 7]
    assert parents.tolist() == [NO_PARENT, 0, 0, 1, 3, NO_PARENT]


@pytest.mark.parametrize("seed", range(6))
def test_the_selection_is_the_likeliest_forest_that_the_quotas_allow(seed):
    search = checks.random_search(random.Random(seed), 3, 2)
    quotas = [
        quota._replace(least=min(quota.least, 1), most=min(quota.most, 2))
        for quota in search.quotas
    ]
    budget = min(3, sum(quota.most for quota in quotas))
    _, parents, chances, origins, _ = searched(
        make("torch"), search._replace(quotas=quotas), budget
    )
    roots = {quota.root for quota in quotas}

    def allowed(drafts):
        counts = [sum(0 < draft - q.root <= q.grown + q.given for draft in drafts) for q in quotas]
        fair = all(q.least <= count <= q.most for q, count in zip(quotas, counts, strict=True))
        return fair and all(parents[draft] in roots or parents[draft] in drafts for draft in drafts)

    def worth(drafts):
        return math.fsum(chances[draft] for draft in drafts)

    forests = filter(allowed, combinations(set(range(len(parents))) - roots, budget))
    chosen = set(origins) - roots
    assert len(chosen) == budget and allowed(chosen)
    assert worth(chosen) == max(map(worth, forests))


@pytest.mark.parametrize("backend", BACKENDS)
def test_faulty_scores_still_give_a_tree_of_falling_chances_and_distinct_siblings(backend):
    search = checks.random_search(random.Random(0), 40, 5)
    *_, budget = checks.budgets(search.quotas)
    tokens, parents, chances, origins, new_parents = searched(make(backend), search, budget)
    drafts = [node for node, parent in enumerate(parents) if parent != NO_PARENT]
    assert all(0 <= chances[draft] <= chances[parents[draft]] for draft in drafts)
    assert all(chances[draft] == 0 for draft in drafts if tokens[draft] == NO_DRAFT)
    edges = [(parents[draft], tokens[draft]) for draft in drafts if tokens[draft] != NO_DRAFT]
    assert len(set(edges)) == len(edges) > len(drafts) / 2
    for node, (origin, parent) in enumerate(zip(origins, new_parents, strict=True)):
        assert parent < node
        assert parents[origin] == (NO_PARENT if parent == NO_PARENT else origins[parent])


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_are_placed_as_in_the_example_of_a_branching_batch(backend):
    tree = make_tree([{}, *[{"position": 10, "slot": 3}] * 4], [0, 5, 6, 7, 8], [-1, -1, 1, 1, 3])
    batch = Batch(torch.ones(BRANCHING_FIELDS, 4, dtype=torch.int32))
    make(backend).search.place_nodes(batch, tree, None, ints([-1, 0, 1, 2, 3]), lookahead=1)
    assert batch.tokens.tolist() == [5, 6, 7, 8]
    assert batch.positions.tolist() == batch.horizons.tolist() == [9, 10, 10, 11]
    assert batch.places.tolist() == [9, 10, 11, 12]
    assert (batch.anchors.tolist(), batch.slots.tolist()) == ([9] * 4, [3] * 4)
    assert batch.paths[:2].T.tolist() == [[0, 0], [10, 0], [11, 0], [11, 12]]
    assert not batch.paths[2:].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_accepted_paths_follow_the_targets_tokens(backend):
    """The first tree is 0 - 1 - 3, 0 - 2 - 4 and 2 - 5. The second is as long a chain as can be."""
    parents = [NO_PARENT, 0, 0, 1, 2, 2, NO_PARENT, *range(6, 6 + MAX_CHAIN), NO_PARENT]
    tree = make_tree([{}] * len(parents), list(range(len(parents))), parents)
    chosen = ints([2, 3, 5, 0, 0, 0, *range(7, len(parents) + 1)])
    paths = make(backend).search.accepted_paths(tree, chosen, 100 + tree.tokens, 2)
    assert paths.tolist() == [[100, 102, 105, *[-1] * 14], list(range(106, 107 + MAX_CHAIN))]


@pytest.mark.parametrize(("sequences", "depth"), [(1, MAX_CHAIN), (12, MAX_CHAIN), (150, 2)])
@pytest.mark.parametrize("backend", NATIVE)
def test_native_searches_are_the_references(backend, sequences, depth):
    checks.whole_search(make(backend), sequences, depth)


@pytest.mark.parametrize("backend", NATIVE)
def test_tied_chances_share_a_budget_as_in_the_reference(backend):
    checks.sharing(make(backend), 100)


def test_neither_threads_nor_vectors_change_a_bit_of_a_search():
    search = checks.random_search(random.Random(1), 100, 4)
    *_, budget = checks.budgets(search.quotas)
    alone = searched(make("native"), search, budget)
    torch.set_num_threads(3)
    assert searched(make("haswell"), search, budget) == alone


def test_a_recorded_search_reads_whatever_its_buffers_then_hold():
    kernels, search = make("native"), checks.random_search(random.Random(2), 5, 3)
    quotas, budget = ints(search.quotas), ints([0])
    nodes = len(quotas) + sum(quota.most for quota in search.quotas)

    def run(tree, candidates):
        for forks in search.forks:
            kernels.search.extend(tree, candidates, forks)
        origins, parents = kernels.search.select(tree, candidates, quotas, budget, nodes)
        tokens = kernels.take_rows(tree.tokens, origins)
        verified = tree._replace(tokens=tokens, parents=parents)
        batch = Batch(torch.empty(BRANCHING_FIELDS, nodes, dtype=torch.int32))
        kernels.search.place_nodes(batch, tree, origins, None, 0)
        return origins, batch.data, kernels.search.accepted_paths(verified, tokens, origins, 5)

    tree, candidates = checks.copied(search, CPU)
    replay = kernels.recorder(Group())(lambda: run(tree, candidates))
    for budget[0] in checks.budgets(search.quotas):
        tree.tokens.copy_(search.tree.tokens)
        candidates.chances.copy_(search.candidates.chances)
        assert all(map(torch.equal, replay(), run(*checks.copied(search, CPU))))

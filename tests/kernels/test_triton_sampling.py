"""The Triton sampler, search and row copies: their interpreted results, and their compilation.

TRITON_INTERPRET is read when a kernel is decorated, so this file runs itself in another process.
"""

import json
import re

import numpy as np
import pytest
import torch

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.search import FORK_WORDS, Candidates, Quota
from dist_specdec.kernels.tree import SETTINGS_WORDS, DraftTree
from dist_specdec.parallel.group import Group
from dist_specdec.rank.self_check import search
from dist_specdec.tools.gpu_check.degrees import RanksInTurn
from dist_specdec.tools.gpu_check.kernels.cases import HIDDEN, VOCAB
from dist_specdec.tools.gpu_check.kernels.sampling import cases
from dist_specdec.tools.gpu_check.kernels.trees import make_tree
from tests.kernels.test_triton_compiled import chip  # noqa: F401
from tests.kernels.test_triton_interpreted import failure, run_interpreted

pytestmark = pytest.mark.slow

CASES = dict(cases(torch.device("cpu"), full=False))


def self_check():
    from dist_specdec.kernels.triton.backend import TritonKernels

    kernels = TritonKernels(torch.device("cpu"), torch.float32)
    search.check_search(kernels)
    search.check_runners_up(kernels, 64, [Group()])


CASES["the search's check at a start"] = self_check


@pytest.fixture(scope="module")
def failures():
    return run_interpreted("tests.kernels.test_triton_sampling")


@pytest.mark.parametrize("name", CASES)
def test_interpreted(failures, name):
    assert failures[name] is None, failures[name]


def words(*shape):
    return torch.empty(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("truncates", "ranks", "launches"),
    [
        (False, 8, ["score_blocks", "best_of_blocks", "best_of_ranks"]),
        (True, 3, ["score_blocks", "fill_histograms", "sift_blocks", "settle_row"]),
    ],
)
def test_sampling_compiles_once_for_any_rows(chip, truncates, ranks, launches):  # noqa: F811
    kernels = chip()
    widths = tuple(map(len, torch.arange(VOCAB).tensor_split(ranks)))
    for rows in 1, 5, 16:
        group = RanksInTurn(0, ranks)
        tree = make_tree([{}] * 16, masks=words(rows, VOCAB // 32))._replace(truncates=truncates)
        logits, tallies = torch.empty(rows, widths[0]), words(17, VOCAB)
        columns = Columns(torch.arange(VOCAB), widths, group)
        chosen = kernels.sampling.sample(logits, columns, tree, words(16)[-rows:], tallies)
        kernels.sampling.accept(tree, words(16), tallies)
        assert (chosen.shape, chosen.dtype) == ((rows,), torch.int32)
        assert [sent.shape for sent in group.sent] == [logits.shape if truncates else (rows, 1)]
    for name in *launches, "tally_accepted":
        assert len(kernels.built(name)) == 1
    # Scores must round as on a CPU: no approximate quotient, and no fused product.
    [scoring] = kernels.built("score_blocks")
    assert set(re.findall(r"\b(?:div|fma)\.\S*f32", scoring["ptx"])) <= {"div.rn.f32"}


# For kernels that have no code of their own for any architecture, one is enough.
on_hopper = pytest.mark.parametrize("chip", [90], indirect=True, ids="sm_{}".format)


@on_hopper
@pytest.mark.parametrize("truncates", [False, True])
def test_runners_up_take_the_samplers_launches_and_one_all_gather(chip, truncates):  # noqa: F811
    kernels, group = chip(), RanksInTurn(0, 2)
    tree = make_tree([{}] * 16)._replace(truncates=truncates)
    logits = torch.empty(5, VOCAB // 2)
    columns = Columns(torch.arange(VOCAB), (VOCAB // 2,) * 2, group)
    choices = kernels.sampling.best(logits, columns, tree, words(5), words(17, VOCAB))
    assert (choices.shape, choices.dtype) == ((5, 2 * CHOICES), torch.int32)
    assert [sent.shape for sent in group.sent] == [logits.shape if truncates else (5, CHOICES)]
    assert len(kernels.built("settle_row" if truncates else "best_of_ranks")) == 1


@on_hopper
def test_the_search_compiles_once_for_any_sizes_and_approximates_nothing(chip):  # noqa: F811
    kernels = chip()
    for sequences, nodes in (1, 1), (5, 16), (4096, 9001):
        tokens, parents, chances = words(3, nodes)
        tree = DraftTree(tokens, parents, words(nodes, SETTINGS_WORDS), None, False)
        candidates = Candidates(chances, words(nodes, 2 * CHOICES))
        kernels.search.extend(tree, candidates, words(sequences, FORK_WORDS))
        quotas = words(sequences, len(Quota._fields))
        origins, _ = kernels.search.select(tree, candidates, quotas, words(1), nodes)
        batch = Batch(words(BRANCHING_FIELDS, nodes))
        kernels.search.place_nodes(batch, tree, origins, None, sequences % 2)
        paths = kernels.search.accepted_paths(tree, tokens, origins, sequences)
        assert paths.shape == (sequences, 1 + MAX_CHAIN)
    for name in "rank_drafts", "share_budget", "place_nodes", "accepted_paths":
        assert len(kernels.built(name)) == 1
    [extending] = kernels.built("extend_forks")
    assert not re.search(r"\.approx|\.ftz|div\.full|\.f64", extending["ptx"])


def test_row_copies_and_the_clock_compile_once_for_any_rows(chip):  # noqa: F811
    kernels = chip()
    for rows in 1, 5, 16:
        kernels.take_rows(torch.empty(64, 3 * HIDDEN)[:, :HIDDEN], words(16)[-rows:])
        kernels.copy_rows(words(64), words(rows), target_rows=words(16)[-rows:])
    assert len(kernels.built("_copy_rows")) == 2
    assert kernels.read_clock(np.zeros(1)).shape == (2,)
    [clock] = kernels.built("_read_clock")
    assert "%globaltimer" in clock["ptx"]


if __name__ == "__main__":
    print(json.dumps({name: failure(check) for name, check in CASES.items()}))

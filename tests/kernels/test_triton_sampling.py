"""The Triton sampler and row copies: their results under the interpreter, and their compilation.

TRITON_INTERPRET is read when a kernel is decorated, so this file runs itself in another process.
"""

import json
import re

import numpy as np
import pytest
import torch

from dist_specdec.kernels.sampling import Columns
from dist_specdec.tools.gpu_check.degrees import RanksInTurn
from dist_specdec.tools.gpu_check.kernels.cases import HIDDEN, VOCAB
from dist_specdec.tools.gpu_check.kernels.sampling import cases
from dist_specdec.tools.gpu_check.kernels.trees import make_tree
from tests.kernels.test_triton_compiled import chip  # noqa: F401
from tests.kernels.test_triton_interpreted import failure, run_interpreted

pytestmark = pytest.mark.slow

CASES = dict(cases(torch.device("cpu"), full=False))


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
        assert [sent.shape for sent in group.sent] == [logits.shape if truncates else (rows,)]
    for name in *launches, "tally_accepted":
        assert len(kernels.built(name)) == 1
    # Scores must round as on a CPU: no approximate quotient, and no fused product.
    [scoring] = kernels.built("score_blocks")
    assert set(re.findall(r"\b(?:div|fma)\.\S*f32", scoring["ptx"])) <= {"div.rn.f32"}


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

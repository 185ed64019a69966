"""The Triton sampler compiles for a GPU with biases too. gpu-check's cases hold its results."""

import re

import pytest
import torch

from dist_specdec.kernels.sampling import Columns
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels.cases import VOCAB
from dist_specdec.tools.gpu_check.kernels.trees import make_tree
from tests.kernels.test_triton_compiled import chip  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("chip", [90], indirect=True, ids="sm_{}".format)
def test_a_bias_compiles_once_for_any_rows_and_fuses_no_product(chip):  # noqa: F811
    kernels = chip(only=["score_blocks"])
    columns = Columns(torch.arange(VOCAB), (VOCAB,), Group())
    tables = torch.empty(3, VOCAB, dtype=torch.int32), torch.empty(3, VOCAB)
    for rows in 1, 5:
        tree = make_tree([{"biased": 1}] * rows)
        kernels.sampling.sample(torch.empty(rows, VOCAB), columns, tree, None, *tables)
    [scoring] = kernels.built("score_blocks")
    assert set(re.findall(r"\b(?:div|fma)\.\S*f32", scoring["ptx"])) <= {"div.rn.f32"}

"""The kernels of data-parallel attention. `test_triton_interpreted.py` runs these for Triton."""

import pytest
import torch

from dist_specdec.kernels.batch import BRANCHING_FIELDS
from dist_specdec.tools.gpu_check.kernels import partition
from tests.kernels.test_kernels import BACKENDS, make

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize(("rows", "fields"), [(1, 3), (70, BRANCHING_FIELDS)])
def test_a_groups_rows_come_first_in_their_order_and_then_padding(backend, rows, fields):
    partition.own_rows(make(backend), rows, fields)


@pytest.mark.parametrize("width", [5, 9000])
def test_gathered_rows_keep_their_bits_and_missing_ones_are_negative_zero(backend, width):
    partition.gathering(make(backend, torch.float32), width)

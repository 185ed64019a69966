"""The block drafters' C kernels against the torch ones, which tests/drafters holds to oracles."""

import pytest
import torch

from dist_specdec.tools.gpu_check.kernels import blocks
from tests.kernels.test_kernels import DTYPES, NATIVE, make

pytestmark = pytest.mark.parametrize("backend", NATIVE)


@pytest.mark.parametrize(("width", "lags", "group_width"), [(96, 2, 16), (35, 3, 5), (7, 1, 1)])
def test_a_convolution_is_right_and_stays_within_its_block(backend, width, lags, group_width):
    blocks.convolution(make(backend), width, lags, group_width)


def test_a_blend_is_right_however_far_its_gate_saturates(backend):
    blocks.blending(make(backend, torch.float32), 37)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [4, 16, 21])
def test_candidates_are_found_and_scored_alike_however_tokens_are_split(backend, dtype, count):
    blocks.candidates(make(backend, dtype), 1003, count, 24)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 40, 64])
def test_a_centroid_head_scores_the_chosen_clusters_and_no_others(backend, dtype, width):
    blocks.clusters(make(backend, dtype), 29, 18, 4, width)

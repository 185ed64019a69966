"""Branching batches on the CPU backends, against plain decoding of each path.

The checks are those of `gpu-check`, which tests/kernels/test_triton_interpreted.py runs on Triton.
"""

import pytest
import torch

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.kernels.batch import BRANCHING_FIELDS
from dist_specdec.kernels.interface import Heads
from dist_specdec.parallel.group import Group
from dist_specdec.rank.graphs import GraphPool, PassGraphs
from dist_specdec.tools.gpu_check.kernels import branches
from dist_specdec.tools.gpu_check.kernels.branches import Tree
from tests.kernels.test_kernels import make

BACKENDS = ["native", "haswell", "torch"]
POOLS = [torch.float32, torch.bfloat16, torch.float8_e4m3fn]
# Paths cross the edges of vectors, pages and spans (256 keys), or start right at one.
TREES = [
    Tree(anchor=0, drafts=9),
    Tree(anchor=15, drafts=12, depth=3),
    Tree(anchor=250, drafts=63),
    Tree(anchor=255, drafts=7),
    Tree(anchor=256, drafts=7),
    Tree(anchor=300, drafts=0, ordinary=70),  # a prefill chunk
    Tree(anchor=254, drafts=8, ordinary=20),  # one that ends in a tree
    Tree(anchor=505, drafts=128, ordinary=0, earlier=120),  # a drafter's level
]


def cut_heads(dim, window=None):
    """Query heads 2 to 6 of 9, so both ends of this rank's share cut through a group of three."""
    shape = AttentionShape(9, 3, dim, Rope(()), dim**-0.5, window)
    return Heads(shape, range(2, 7), range(3), None, None, 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pool", POOLS, ids=str)
@pytest.mark.parametrize(("dim", "window"), [(16, None), (80, 5), (32, 252)])
def test_every_node_gets_the_bits_of_plain_decoding(backend, pool, dim, window):
    branches.attending(make(backend), cut_heads(dim, window), pool, TREES)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_kept_paths_lie_where_a_chain_would_in_every_layer(backend, pool):
    branches.compacting(make(backend), cut_heads(48), pool, layers=3)


@pytest.mark.parametrize("how", ["native", "graphs"])
def test_a_pass_is_recorded_once_for_each_kind_of_batch(how):
    kernels = make("native")

    def run(data):
        return (kernels.take_rows(data[-1], None)[:, None],)

    if how == "native":
        replay = kernels.replayable(run, Group())
    else:
        replay = PassGraphs(run, GraphPool(torch.device("cpu")), spare_slot=9, most_rows=8)
    for fields in 3, BRANCHING_FIELDS, 3:
        data = torch.randint(9, (fields, 3), dtype=torch.int32)
        assert torch.equal(replay(data)[0][:, 0], data[-1])

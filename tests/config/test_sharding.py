"""Who owns which heads, against brute force."""

import pytest

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import INPUTS, Split, head_share
from dist_specdec.config.tensors import TensorSpec, column_parallel, row_parallel, with_biases


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 16), (32, 4), (42, 14), (8, 1)])
def test_every_query_head_has_one_rank_which_holds_just_the_kv_heads_it_reads(heads, kv_heads):
    shape = AttentionShape(heads, kv_heads, 16, Rope(()), 1.0)
    read_by = [kv for kv in range(kv_heads) for _ in range(heads // kv_heads)]
    for size in range(1, heads + 1):
        shares = [head_share(shape, rank, size) for rank in range(size)]
        assert [head for queries, _ in shares for head in queries] == list(range(heads))
        for queries, kv in shares:
            assert abs(len(queries) - heads / size) < 1
            assert set(kv) == {read_by[head] for head in queries}


def test_each_section_of_an_axis_is_split_alike():
    spec = TensorSpec((5, 18), Split(INPUTS, blocks=3, sections=(12, 6)))
    assert spec.slices(0, 2) == [(range(5), range(8)), (range(5), range(12, 16))]
    assert spec.slices(1, 2) == [(range(5), range(8, 12)), (range(5), range(16, 18))]
    assert [spec.held_share(rank, 2) for rank in (0, 1)] == [2 / 3, 1 / 3]


def test_a_bias_is_split_only_if_the_outputs_are():
    weights = {"up.weight": column_parallel(6, 4), "down.weight": row_parallel(4, 6)}
    manifest = with_biases(weights, lambda name: True)
    assert manifest["up.bias"].slices(1, 2) == [(range(3, 6),)]
    assert manifest["down.bias"].slices(1, 2) == [()]

"""Who owns which heads, against brute force."""

import pytest

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import INPUTS, Split, by_feature_run, head_share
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


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(12, 2, 5), (8, 4, 5), (16, 2, 7), (28, 4, 8)]
)
def test_no_rank_straddles_two_kv_heads_at_these_uneven_degrees(heads, kv_heads, size):
    shape = AttentionShape(heads, kv_heads, 16, Rope(()), 1.0)
    assert {len(head_share(shape, rank, size)[1]) for rank in range(size)} == {1}


@pytest.mark.parametrize(
    ("width", "heads"), [(21504, 32), (27648, 40), (8192, 24), (10240, 8), (8960, 12), (28672, 64)]
)
def test_an_mlp_is_divided_nearly_evenly_and_no_rank_holds_more_than_the_first(width, heads):
    split = by_feature_run(width, heads, INPUTS)
    for size in range(1, min(heads, 16) + 1):
        held = [len(split.spans(width, rank, size)[0]) for rank in range(size)]
        assert sum(held) == width and held[0] == max(held)
        a_block = 0 if size in (2, 4, 8, 16) else width / 32
        assert held[0] < width / size + a_block + split.unit

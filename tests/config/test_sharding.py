"""Who owns which heads, against brute force."""

import pytest

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import head_share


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

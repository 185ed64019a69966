"""Page and block counts, against brute force and against what the ranks allocate."""

import pytest

from dist_specdec import ConfigError
from dist_specdec.config.caches import PAGE, CacheGroup
from dist_specdec.planning.memory import kv_bytes
from dist_specdec.planning.planner import lay_out
from dist_specdec.tools.gpu_check.models import Gemma
from tests.builders import plan
from tests.cache.pools import caches_on
from tests.support import GEMMA, GEMMA_HEAD


@pytest.fixture(scope="module")
def large():
    return Gemma().plan()


@pytest.mark.parametrize("window", [1, 8, 16, 17, 33])
@pytest.mark.parametrize("in_flight", [1, 5, 16, 40])
@pytest.mark.parametrize("per_block", [1, 3])
def test_a_sliding_group_allows_for_every_block_that_a_pass_touches(window, in_flight, per_block):
    group, most = CacheGroup(False, window, {}, in_flight, pages_per_block=per_block), 0
    for start in range(100):
        rows = [row for row in range(start + in_flight) if start - row < window]
        assert group.first_needed(start) == rows[0] // PAGE
        most = max(most, len({row // PAGE // per_block for row in rows}))
        assert most <= group.blocks_held(start + in_flight)
    assert group.blocks_held(10**6) == most


@pytest.mark.parametrize("tp", range(1, 9))
def test_blocks_add_little_to_the_rows_of_the_31bs_sequences(tp, large):
    options = large.options.model_copy(update={"tp": tp})
    laid = lay_out(options, large.target, large.draft, "")
    (pool,) = laid.kv_pools
    for length in (1024, 32768):
        rows = max(
            sum(g.held(length, 1) * g.page_bytes.get(rank, 0) for g in laid.cache_groups)
            for rank in range(tp)
        )
        blocks = sum(group.blocks_held(length, 1) for group in laid.cache_groups)
        assert rows <= blocks * max(pool.block_bytes.values()) <= (1.07 if 8 % tp else 1.02) * rows
    if tp == 1:
        assert [group.pages_per_block for group in laid.cache_groups] == [1, 10, 50]


@pytest.mark.parametrize("memory", [500_000, 1 << 20, 10 << 20])
@pytest.mark.parametrize(
    "mapping", [{}, {"tp": 3}, {"tp": 8, "draft_tp": 1}, {"tp": 4, "draft_placement": "dedicated"}]
)
def test_the_pool_fills_the_budget_without_passing_it(memory, mapping):
    laid = plan(GEMMA, draft=GEMMA_HEAD, kv_cache_memory=memory, **mapping)
    used = []
    for rank in laid.placement.world:
        layers = [layer for cache in caches_on(laid, rank) for layer in cache.layers]
        sizes = {s.data_ptr(): s.nbytes() for s in (kv.pool.untyped_storage() for kv in layers)}
        assert list(sizes.values()) == [kv_bytes(laid, rank)]
        used += sizes.values()
    assert 0.8 * memory < max(used) <= memory


def test_memory_that_holds_a_sequences_pages_is_rounded_up_to_their_blocks():
    model, length = Gemma(drafter="dflash"), 4096
    groups = model.plan(max_seq_len=length).cache_groups
    pages = sum((group.held(length) + 1) * group.page_bytes[0] for group in groups)
    laid = model.plan(max_seq_len=length, kv_cache_memory=pages)
    assert laid.max_seq_len == length and pages < kv_bytes(laid, 0) < 1.1 * pages
    with pytest.raises(ConfigError, match=f"needs {pages:,} bytes"):
        model.plan(max_seq_len=length, kv_cache_memory=pages - 1)

"""Page counts, against brute force and against what the ranks allocate."""

import pytest
import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.config.caches import PAGE, CacheGroup
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group
from tests.builders import plan
from tests.support import GEMMA, GEMMA_HEAD


@pytest.mark.parametrize("window", [1, 8, 16, 17, 33])
@pytest.mark.parametrize("in_flight", [1, 5, 16, 40])
def test_a_sliding_group_allows_for_every_page_that_a_pass_touches(window, in_flight):
    group, most = CacheGroup(False, window, {}, in_flight), 0
    for start in range(100):
        rows = [row for row in range(start + in_flight) if start - row < window]
        assert group.first_needed(start) == rows[0] // PAGE
        most = max(most, len({row // PAGE for row in rows}))
        assert most <= group.held(start + in_flight)
    assert group.held(10**6) <= most + 1


@pytest.mark.parametrize("memory", [250_000, 1 << 20, 10 << 20])
@pytest.mark.parametrize(
    "mapping", [{}, {"tp": 3}, {"tp": 8, "draft_tp": 1}, {"tp": 4, "draft_placement": "dedicated"}]
)
def test_pools_fill_the_budget_without_passing_it_and_hold_the_longest_sequence(memory, mapping):
    laid = plan(GEMMA, draft=GEMMA_HEAD, kv_cache_memory=memory, **mapping)
    kernels = TorchKernels(torch.device("meta"), torch.float32)
    used = dict.fromkeys(laid.placement.world, 0)
    for draft, ranks in enumerate([laid.placement.target, laid.placement.draft]):
        for index, rank in enumerate(ranks):
            cache = KvCache(laid, bool(draft), kernels, Group(index, len(ranks)))
            used[rank] += sum(layer.pool.nbytes for layer in cache.layers)
    assert memory / 2 < max(used.values()) <= memory
    assert all(group.held(laid.max_seq_len) <= group.pages for group in laid.cache_groups)

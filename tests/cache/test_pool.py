"""One allocation for all of a rank's cache groups: who owns which bytes, and what that costs."""

import random
from itertools import pairwise
from unittest import mock

import psutil
import pytest
import torch

from dist_specdec.cache import pool as pooling
from dist_specdec.cache.pool import RankPool
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.protocol import NewPages
from tests.builders import local, plan, random_ids
from tests.cache.pools import caches_on
from tests.models import latent_models, mtp_models, seq2seq_models
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Engine options by name, for every kind of cache group."""
    hybrid = mtp_models.Family(tmp_path_factory.mktemp("mamba"), "nemotron_h", 1)
    latent, _ = latent_models.deepseek(tmp_path_factory.mktemp("latent"))
    return {
        "eagle3": {"target": GEMMA, "draft": GEMMA_HEAD},
        "assistant": {"target": GEMMA, "draft": CHECKPOINTS / "gemma4-tiny-assistant"},
        "dflash": {"target": GEMMA, "draft": CHECKPOINTS / "gemma4-tiny-dflash"},
        "mamba": {"target": hybrid.folder, "method": "mtp"},
        "latent": {"target": latent, "draft": latent},
        "t5": {"target": seq2seq_models.folder("t5"), "draft": seq2seq_models.folder("t5")},
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle3", {"kv_cache_dtype": "float8"}),
        ("eagle3", {"tp": 3, "draft_tp": 2}),
        ("dflash", {"tp": 3, "draft_placement": "dedicated"}),
        ("mamba", {"dtype": "bfloat16"}),
        ("mamba", {"tp": 3}),
        ("latent", {"tp": 2}),
        ("t5", {"tp": 3}),
    ],
)
def test_no_two_pages_share_a_byte_however_the_blocks_are_dealt(name, options, models):
    laid = plan(kv_cache_memory="1MiB", max_seq_len=64, **models[name], **options)
    owners = {}  # the group of each pool's every block
    for index, group in enumerate(laid.cache_groups):
        for block in range(laid.kv_pools[group.pool].blocks):
            owners.setdefault((group.pool, block), []).append(index)
    rng = random.Random(0)
    owners = {block: rng.choice(groups) for block, groups in owners.items()}

    for rank in laid.placement.world:
        caches = caches_on(laid, rank)
        by_model = {rank not in laid.placement.target or n > 0: c for n, c in enumerate(caches)}
        spans = []  # the first byte of every layer's every page, and its size
        for index, group in enumerate(laid.cache_groups):
            if rank not in group.page_bytes:
                continue
            cache = by_model[group.draft]
            layers = [(cache.source if group.source else cache.layers)[n] for n in group.layers]
            spans += [span(kv, slot=-1) for kv in layers]
            blocks = [block for (_, block), owner in owners.items() if owner == index]
            places = range(group.pages_per_block)
            pages = [block * len(places) + place for block in blocks for place in places]
            step = group.covering(1)
            for start in range(0, len(pages) - step + 1, step):
                cache.pool.assign([NewPages(index, 1, 0, pages[start : start + step])])
                spans += [span(kv, slot=1) for kv in layers]
        spans.sort()
        assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))
        assert sum(size for _, size in spans) > caches[0].pool.memory.nbytes / 3


def span(kv, slot):
    page = kv.pool[kv.table[slot, 0]]
    assert page.is_contiguous()
    return page.data_ptr(), page.nbytes


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("eagle3", "assistant", "dflash", "mamba", "latent", "t5")),
        ("eagle3", {"kernels": "torch"}),
        ("eagle3", {"dtype": "bfloat16"}),
        ("eagle3", {"kv_cache_dtype": "float8"}),
    ],
)
def test_what_another_group_left_in_a_block_changes_no_bit(name, options, models, monkeypatch):
    def generate():
        prompts = [random_ids(count, seed=count, low=10, high=50) for count in (3, 17, 41)]
        params = {"max_tokens": 20, "ignore_eos": True, "logprobs": 3, "trace": True}
        sizes = {"kv_cache_memory": "4MiB", "max_seq_len": 96, "max_batch_tokens": 24}
        with local(chain=3, **sizes, **models[name], **options) as engine:
            results = engine.generate_many(prompts, **params)
        assert [result.error for result in results] == [None] * 3
        return [(r.logprobs, [each["proposed"] for each in r.trace]) for r in results]

    def poisoned(pool, laid, rank, *rest):
        """All ones is a NaN in every float type, and -1 as a state's position."""
        real(pool, laid, rank, *rest)
        (sizes,) = laid.kv_pools
        pool.memory[: sizes.blocks * sizes.block_bytes[rank]] = 0xFF

    clean, real = generate(), RankPool.__init__
    monkeypatch.setattr(RankPool, "__init__", poisoned)
    assert generate() == clean


def test_a_steps_pages_take_one_upload_and_one_kernel_for_both_models(monkeypatch):
    laid = plan(GEMMA, draft=GEMMA_HEAD, kv_cache_memory="4MiB")
    kernels = mock.Mock(wraps=TorchKernels(torch.device("cpu"), torch.float32))
    kernels.device, kernels.dtype = torch.device("cpu"), torch.float32
    caches = caches_on(laid, 0, kernels)
    monkeypatch.setattr(pooling, "upload", upload := mock.Mock(wraps=pooling.upload))
    everywhere = [NewPages(group, slot, 2, [1, 2]) for group in range(3) for slot in range(16)]
    for updates, count in (([], 0), (everywhere, 1)):
        caches[0].pool.assign(updates)
        assert upload.call_count == len(kernels.method_calls) == count
    for kv in (kv for cache in caches for kv in cache.layers):
        assert (kv.table[:-2] != 0).nonzero().tolist() == [
            [s, n] for s in range(16) for n in (2, 3)
        ]


def test_a_cpus_pool_takes_memory_only_as_it_fills():
    laid = plan(GEMMA, draft=GEMMA_HEAD, kv_cache_memory=1 << 30, max_batch=256)
    before = psutil.Process().memory_info().rss
    (target, _) = caches_on(laid, 0)
    assert target.pool.memory.nbytes > 1 << 29
    assert psutil.Process().memory_info().rss - before < 1 << 26

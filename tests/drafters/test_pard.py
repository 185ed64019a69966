"""PARD's logits against a cache-free pass of transformers over the tokens and the masks."""

import pytest
import torch

from dist_specdec.kernels.interface import Kernels
from dist_specdec.models.common.decoder import Decoder
from tests.builders import local, plan, random_ids, random_qwen3, threaded, variant
from tests.drafters.watching import HOT, assert_logits_match, assert_rounds_vary, watched
from tests.models import oracles

MASK = 4
PROMPT = random_ids(37)
REQUESTS = [
    {"prompt": PROMPT, "chain": 4},
    {"prompt": random_ids(1, 1), "chain": 1},
    {"prompt": random_ids(50, 2), "chain": 0},
    {"prompt": PROMPT[:33] + random_ids(5, 3), "chain": 8, "frequency_penalty": 1, "top_k": 500},
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return random_qwen3(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """With a sliding layer, whose window the masks must not move."""
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    marks = {"pard_token": MASK, "spd_type": "pard"}
    return random_qwen3(tmp_path_factory.mktemp("draft"), seed=1, **window, **marks)


@pytest.fixture(scope="module")
def oracle(draft):
    model = oracles.load(draft)

    def chain(committed, drafts):
        return oracles.logits(model, committed + [MASK] * (len(drafts) - 1))[-len(drafts) :]

    return chain


@pytest.fixture(scope="module")
def alone(target, draft):
    """Each request's result when it has the engine to itself."""
    with local(target, draft=draft) as engine:
        return [engine.generate_many([request], **HOT)[0] for request in REQUESTS]


@pytest.mark.parametrize("tp", [1, 2])
def test_draft_logits_match_through_rejections(tp, target, draft, oracle):
    with watched(target, draft=draft, chain=4, tp=tp) as (engine, seen):
        result = engine.generate(PROMPT, **HOT)
    assert_rounds_vary(result)
    assert_logits_match(result, seen, oracle)


def test_seeded_sampling_equals_plain(target, alone):
    with local(target) as engine:
        plain = engine.generate_many(REQUESTS, **HOT)
    assert [each.token_ids for each in alone] == [each.token_ids for each in plain]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_tokens": 16},
        {"tp": 2, "draft_tp": 1},
        {"tp": 1, "draft_placement": "dedicated"},
        {"tp": 2, "draft_placement": "dedicated"},
        {"padded": True},
    ],
    ids=["batched", "chunked", "draft1", "dedicated1", "dedicated2", "padded"],
)
def test_proposals_are_those_of_a_request_alone(options, target, draft, alone, monkeypatch):
    options = dict(options)
    monkeypatch.setattr(Kernels, "capturable", options.pop("padded", False))
    with threaded(target, draft=draft, **options) as (engine, _):
        results = engine.generate_many(REQUESTS, **HOT)
    assert [each.trace for each in results] == [each.trace for each in alone]


def test_proposals_are_the_same_after_a_prefix_cache_hit(target, draft, alone):
    with local(target, draft=draft, prefix_cache=True) as engine:
        engine.generate_many(REQUESTS[:1], **HOT)
        results = engine.generate_many([REQUESTS[0], REQUESTS[3]], **HOT)
        longer = engine.generate(PROMPT + alone[0].token_ids, chain=4, **HOT)
    assert [each.stats.cached_tokens for each in (*results, longer)] == [32, 32, 64]
    assert [each.trace for each in results] == [alone[0].trace, alone[3].trace]
    with local(target, draft=draft) as engine:  # no mask's row was left in a cached page
        assert engine.generate(longer.prompt_token_ids, chain=4, **HOT).trace == longer.trace


def test_draft_logits_match_after_preemption(target, draft, oracle):
    with watched(target, draft=draft, chain=4, kv_cache_memory="320KiB") as (engine, seen):
        results = engine.generate_many([random_ids(30, seed) for seed in range(4)], **HOT)
    assert any(result.stats.preemptions for result in results)
    assert len(seen) > 100
    for (committed, depth), row in list(seen.items())[::3]:
        torch.testing.assert_close(
            row, oracle([*committed], [0] * (depth + 1))[-1], rtol=0, atol=1e-3
        )


def test_a_round_takes_one_pass(target, draft, monkeypatch):
    passes, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *a: passes.append(a[1]) or forward(*a))
    with threaded(target, draft=draft, chain=6, graphs=False) as (engine, ranks):
        result = engine.generate(PROMPT, **HOT)
    _, draft_cache = ranks.runners[0].caches
    in_rounds = passes.count(draft_cache) - 1  # the prompt has a pass of its own
    assert len(oracles.proposals(result)) <= in_rounds <= result.stats.rounds


@pytest.mark.parametrize(
    ("config", "options", "method", "mask"),
    [
        ({"pard_token": 5, "mask_token_id": 6}, {}, "pard", "5"),
        ({"spd_type": "pard", "mask_token_id": 6}, {}, "pard", "6"),
        ({"pard_token": 5}, {"draft_option": {"mask_token_id": 0}}, "pard", "0"),
        ({}, {"method": "pard", "draft_option": {"mask_token_id": 7}}, "pard", "7"),
        ({"mask_token_id": 6}, {}, "model", None),
        ({"pard_token": 5}, {"method": "model"}, "model", None),
    ],
)
def test_the_method_and_the_mask_follow_the_options_then_the_config(
    config, options, method, mask, target, tmp_path
):
    read = plan(target, draft=variant(target, tmp_path / "draft", config), **options).draft
    assert (read.method, read.wiring.get("mask token")) == (method, mask)

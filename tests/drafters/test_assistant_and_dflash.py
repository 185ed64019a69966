"""What both drafters must do, on checkpoints that their oracles' modules trained."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from dist_specdec.cache.layout import noise_stream
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.kernels.torch_sampling import gumbel_noise
from dist_specdec.planning.memory import weight_bytes
from tests.builders import dictate_chains, local, plan, random_ids, threaded
from tests.drafters.logit_oracles import (
    ASSISTANT,
    DFLASH,
    TRACED,
    AssistantOracle,
    ZLabOracle,
    assert_logits_match,
    assert_ten_rounds_with_rejections,
    tokens_a_round,
)
from tests.drafters.watching import watched
from tests.models.oracles import proposals
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
PROMPT = CASES[1]["prompt_ids"]  # 20 tokens, so that its output outgrows every window


@pytest.fixture(scope="module", params=["assistant", "dflash"])
def drafter(request, gemma_oracle):
    folder, oracle, chain = {
        "assistant": (ASSISTANT, AssistantOracle, 3),
        "dflash": (DFLASH, ZLabOracle, 7),
    }[request.param]
    options = {"draft": folder, "chain": chain}
    return SimpleNamespace(name=request.param, oracle=oracle(folder, gemma_oracle), options=options)


@pytest.fixture(scope="module")
def reference(drafter):
    """An engine that the other tests show to be right, for comparing with."""
    with local(GEMMA, **drafter.options) as engine:
        yield engine


@pytest.mark.parametrize(("tp", "kernels"), [(1, "auto"), (2, "auto"), (3, "auto"), (1, "torch")])
def test_logits_match_the_oracle_through_rejections_and_past_the_windows(tp, kernels, drafter):
    with watched(GEMMA, target_ids=False, tp=tp, kernels=kernels, **drafter.options) as (
        engine,
        logits,
    ):
        result = engine.generate(CASES[0]["prompt_ids"], **TRACED | {"max_tokens": 56})
    assert_ten_rounds_with_rejections(result)
    assert any(each["accepted"] for each in result.trace)
    assert_logits_match(logits, result, drafter.oracle)


def test_acceptance_is_the_oracles_and_well_above_one_token_a_round(drafter, reference):
    requests = [{"prompt": c["prompt_ids"], "max_tokens": len(c["token_ids"])} for c in CASES]
    traces = [result.trace for result in reference.generate_many(requests, trace=True)]
    chain = drafter.options["chain"]
    assert traces == [drafter.oracle.rounds(c["prompt_ids"], c["token_ids"], chain) for c in CASES]
    assert tokens_a_round(traces) > 1.5


def test_a_prompt_of_one_token_is_drafted_for(drafter, reference):
    result = reference.generate([2], **TRACED | {"max_tokens": 12})
    assert result.trace == drafter.oracle.rounds([2], result.token_ids, drafter.options["chain"])


@pytest.mark.parametrize("chunk", [7, 1])
def test_proposals_do_not_depend_on_how_the_prompt_is_chunked(chunk, drafter, reference):
    prompt = random_ids(90)
    with local(GEMMA, max_batch_tokens=chunk, **drafter.options) as engine:
        assert engine.generate(prompt, **TRACED).trace == reference.generate(prompt, **TRACED).trace


def test_proposals_do_not_depend_on_the_rest_of_the_batch(reference):
    requests = [
        {"prompt": random_ids(length, length), "chain": chain, "temperature": length % 2}
        for length, chain in [(40, 1), (7, 5), (70, 0), (33, 2), (16, 7)]
    ]
    together = reference.generate_many(requests, seed=3, **TRACED)
    alone = [reference.generate(**request, seed=3, **TRACED) for request in requests]
    assert [each.trace for each in together] == [each.trace for each in alone]


def test_proposals_are_the_same_after_a_prefix_cache_hit(drafter, reference):
    first, second = (random_ids(64) + random_ids(count, count) for count in (9, 1))
    with local(GEMMA, prefix_cache=True, **drafter.options) as engine:
        earlier = engine.generate(first, **TRACED)
        for prompt in (second, first + earlier.token_ids):  # the last reuses rows made in rounds
            result = engine.generate(prompt, **TRACED)
            assert result.stats.cached_tokens >= len(prompt) - 32
            assert result.trace == reference.generate(prompt, **TRACED).trace


def test_logits_are_right_after_preemption(drafter):
    tight = {"kv_cache_memory": "1.25MiB", "max_seq_len": 96, "max_batch_tokens": 16}
    with watched(GEMMA, target_ids=False, **tight, **drafter.options) as (engine, logits):
        prompts = [{"prompt": random_ids(12, seed)} for seed in range(4)]
        results = engine.generate_many(prompts, **TRACED)
    result = max(results, key=lambda each: each.stats.preemptions)
    assert result.stats.preemptions
    ids = result.prompt_token_ids + result.token_ids
    seen = drafter.oracle.read(ids)
    firsts = [list(known) for known, depth in logits if not depth]
    own = [known for known in firsts if known == ids[: len(known)]]
    assert len(own) >= 10
    for known in own:
        expected = drafter.oracle.logits(seen, known, 1)[0]
        torch.testing.assert_close(logits[tuple(known), 0], expected, rtol=0, atol=1e-3)


def test_logits_are_right_after_short_and_long_rests(drafter, monkeypatch):
    chains = itertools.cycle([0, 0, 0, 3, 1, 0, 5, *[0] * 70, 2, 2])
    dictate_chains(monkeypatch, chains)
    with watched(GEMMA, target_ids=False, draft=drafter.options["draft"], max_batch_tokens=7) as (
        engine,
        logits,
    ):
        result = engine.generate(PROMPT, **TRACED | {"max_tokens": 100})
    assert max(proposals(result)) > 100
    assert_logits_match(logits, result, drafter.oracle)


def test_sampling_equals_plain_decoding_and_drafts_share_its_noise(drafter):
    sampled = {"temperature": 0.8, "top_k": 0, "top_p": 1, "seed": 5, **TRACED}
    with watched(GEMMA, target_ids=False, **drafter.options) as (engine, logits):
        result = engine.generate(PROMPT, **sampled)
        assert result.token_ids == engine.generate(PROMPT, chain=0, **sampled).token_ids
    for known, rows in assert_logits_match(logits, result, drafter.oracle, greedy=False).items():
        streams = [noise_stream(5, known + depth) for depth in range(len(rows))]
        noisy = rows / 0.8 + torch.stack(
            [gumbel_noise(each, torch.arange(1024)) for each in streams]
        )
        assert proposals(result)[known] == drafter.oracle.choose(noisy)


@pytest.mark.parametrize(
    ("target", "options"),
    [(CHECKPOINTS / "gemma4-tiny-int4", {}), (GEMMA, {"kv_cache_dtype": "float8"})],
    ids=["int4", "float8-kv"],
)
def test_a_quantized_target_or_cache_is_drafted_for_in_bf16(target, options, drafter):
    requests = [{"prompt": case["prompt_ids"], "temperature": 0} for case in CASES]
    with local(target, dtype="bfloat16", **options, **drafter.options) as engine:
        drafted, plain = (engine.generate_many(requests, **TRACED, **o) for o in ({}, {"chain": 0}))
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert tokens_a_round(each.trace for each in drafted) > 1.4


def test_the_method_is_recognised_and_a_config_alone_runs_with_random_weights(drafter):
    assert plan(GEMMA, **drafter.options).draft.method == drafter.name
    with local(GEMMA, load_format="random", method=drafter.name, **drafter.options) as engine:
        assert proposals(engine.generate(PROMPT, **TRACED | {"max_tokens": 6}))


def test_the_borrowed_embedding_is_held_and_counted_once(drafter, monkeypatch):
    tables, pack_table = [], TorchKernels.pack_table
    monkeypatch.setattr(TorchKernels, "pack_table", lambda *a: tables.append(a) or pack_table(*a))
    with threaded(GEMMA, kernels="torch", **drafter.options) as (_, ranks):
        assert len(tables) == 1
    stored = ranks.plan.draft.checkpoint.tensors
    values = sum(torch.Size(t.shape).numel() for n, t in stored.items() if "embed" not in n)
    assert weight_bytes(ranks.plan, 0, draft=True) == 4 * values

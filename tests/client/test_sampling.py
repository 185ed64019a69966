"""A request's tokens are a function of its prompt, parameters and seed, and of nothing else."""

from collections import Counter

import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.client.engines import PROMPTS, REQUESTS, preemptions, start, token_ids
from tests.support import GEMMA


@pytest.fixture(scope="module")
def plain():
    """Each request alone, with no drafter and no cache."""
    with start(draft=None, prefix_cache=False) as engine:
        return [engine.generate(**request, logprobs=3) for request in REQUESTS]


@pytest.fixture(scope="module")
def self_drafting():
    with start(draft=GEMMA, chain=4) as engine:
        yield engine


def oracle_logits(oracle, result):
    """transformers' row for each emitted token."""
    ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    return oracle(ids).logits[0, -len(result.token_ids) :]


@pytest.mark.parametrize("chain", [1, 3, 8, "auto"])
def test_a_head_and_its_chain_length_leave_the_tokens_alone(gemma, plain, chain):
    results = [gemma.generate(**request, chain=chain) for request in REQUESTS]
    assert token_ids(results) == token_ids(plain)
    assert chain == "auto" or all(any(result.stats.accepted) for result in results)


def test_batch_mates_with_other_chains_leave_the_tokens_alone(gemma, self_drafting, plain):
    mixed = [{**request, "chain": number % 5} for number, request in enumerate(REQUESTS * 2)]
    for engine in gemma, self_drafting:
        assert token_ids(engine.generate_many(mixed)) == token_ids(plain) * 2


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_memory": "1.3MB", "prefix_cache": False},
        {"kv_cache_memory": "1.3MB", "chain": "auto"},
        {"kv_cache_memory": "2.4MB", "draft": GEMMA, "chain": 6},
    ],
)
def test_preemption_leaves_the_tokens_alone(plain, options):
    with start(max_seq_len=128, max_batch_tokens=24, **options) as engine:
        results = engine.generate_many(REQUESTS, logprobs=0)
        assert engine.status().kv_usage == 0
    assert token_ids(results) == token_ids(plain)
    assert preemptions(results) > 0
    assert [[each.token_id for each in result.logprobs] for result in results] == token_ids(plain)


def test_a_cache_hit_leaves_the_tokens_alone(gemma, plain):
    gemma.generate_many(REQUESTS)
    results = gemma.generate_many(REQUESTS)
    assert token_ids(results) == token_ids(plain)
    assert [r.stats.cached_tokens for r in results] == [(len(p) - 1) // 16 * 16 for p in PROMPTS]


@pytest.mark.cluster
@pytest.mark.parametrize("tp", [2, 4])
def test_tensor_parallelism_leaves_the_tokens_alone(embedded_ray, plain, tp):
    with start(runtime="ray", tp=tp, max_seq_len=128, kv_cache_memory=2_600_000 // tp) as engine:
        results = engine.generate_many(REQUESTS, logprobs=3)
    assert token_ids(results) == token_ids(plain)
    assert preemptions(results) > 0
    for result, expected in zip(results, plain, strict=True):
        assert any(result.stats.accepted)
        for found, wanted in zip(result.logprobs, expected.logprobs, strict=True):
            assert found.top == pytest.approx(wanted.top, abs=1e-3)


def test_the_target_drafting_for_itself_is_always_accepted(self_drafting):
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.6}
    results = self_drafting.generate_many(
        PROMPTS, temperature=1, top_p=0.9, seed=3, max_tokens=60, min_tokens=60, **penalties
    )
    for result in results:
        assert result.stats.accepted == result.stats.reached == [12, 12, 12, 11]


def test_an_unseeded_request_reports_the_seed_that_repeats_it(gemma):
    options = {"temperature": 1.5, "max_tokens": 30, "ignore_eos": True}
    first, second = gemma.generate_many([PROMPTS[0]] * 2, **options)
    assert first.seed != second.seed and first.token_ids != second.token_ids
    again = gemma.generate(PROMPTS[0], seed=first.seed, **options)
    assert (again.seed, again.token_ids) == (first.seed, first.token_ids)


def test_drafted_tokens_follow_transformers_distribution(gemma, gemma_oracle):
    """The joint distribution of the prefill's token and the first one that was drafted."""
    options, draws = {"temperature": 2, "top_k": 6, "top_p": 0.8, "repetition_penalty": 1.3}, 1200
    process = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(2.0),
            transformers.TopKLogitsWarper(6),
            transformers.TopPLogitsWarper(0.8),
        ]
    )

    def chances(*output):
        ids = torch.tensor([[*PROMPTS[0], *output]])
        row = process(ids, gemma_oracle(ids).logits[:, -1])[0].double().softmax(-1)
        return {token: row[token].item() for token in row.nonzero()[:, 0].tolist()}

    expected = {(a, b): p * q * draws for a, p in chances().items() for b, q in chances(a).items()}
    requests = [{"prompt": PROMPTS[0], "seed": seed} for seed in range(draws)]
    results = gemma.generate_many(requests, max_tokens=3, ignore_eos=True, **options)
    counts = Counter(tuple(ids[:2]) for ids in token_ids(results))
    assert {result.stats.accepted[0] for result in results} == {0, 1}
    assert set(counts) <= set(expected) and len(expected) > 8 and min(expected.values()) > 5
    assert chisquare([counts[pair] for pair in expected], list(expected.values())).pvalue > 1e-3


def test_penalties_count_the_earlier_tokens_of_a_chain(self_drafting, gemma_oracle):
    prompt, options = PROMPTS[0] + PROMPTS[0][1:] * 8, {"max_tokens": 60, "ignore_eos": True}
    free = self_drafting.generate(prompt, **options)
    for penalty in 2, -2:  # the second makes every chain repeat itself
        result = self_drafting.generate(prompt, frequency_penalty=penalty, **options)
        emitted = torch.nn.functional.one_hot(torch.tensor(result.token_ids), 1024)
        scores = oracle_logits(gemma_oracle, result) - penalty * (emitted.cumsum(0) - emitted)
        assert scores.argmax(-1).tolist() == result.token_ids != free.token_ids


def test_logprobs_are_the_targets_for_accepted_corrected_and_bonus_tokens(gemma, gemma_oracle):
    results = gemma.generate_many(
        [*REQUESTS[:6], *PROMPTS], chain=4, logprobs=3, trace=True, max_tokens=48
    )
    assert {each["accepted"] for result in results for each in result.trace} == {0, 1, 2, 3, 4}
    for result in results:
        rows = oracle_logits(gemma_oracle, result).log_softmax(-1)
        for found, token, row in zip(result.logprobs, result.token_ids, rows, strict=True):
            values, ids = row.topk(3)
            assert (found.token_id, list(found.top)) == (token, ids.tolist())
            wanted = [row[token].item(), *values.tolist()]
            assert [found.logprob, *found.top.values()] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_bfloat16_rows_are_bit_identical_across_batches_preemption_and_hits(kernels):
    requests = [{**each, "max_tokens": 20, "min_tokens": 20, "logprobs": 1024} for each in REQUESTS]
    options = {"dtype": "bfloat16", "kernels": kernels}
    with start(**options) as engine:
        alone = [engine.generate(**request, chain=0) for request in requests]
        batched, cached = engine.generate_many(requests), engine.generate_many(requests)
    with start(max_seq_len=96, max_batch_tokens=24, kv_cache_memory="0.5MB", **options) as engine:
        preempted = engine.generate_many(requests)
    assert not any(result.stats.cached_tokens for result in alone + batched)
    assert [r.stats.cached_tokens for r in cached] == [(len(p) - 1) // 16 * 16 for p in PROMPTS]
    assert preemptions(preempted) > 0
    assert len(alone[0].logprobs[0].top) == 1024
    for results in batched, cached, preempted:
        same = [a.logprobs == b.logprobs for a, b in zip(results, alone, strict=True)]
        assert same == [True] * len(alone)

"""`attention_dp` changes no bit of the output, and holds more tokens. The ranks are threads."""

from functools import cache
from unittest.mock import patch

import pytest

from dist_specdec import ConfigError
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.planning.estimate import estimate
from dist_specdec.planning.updating import plan_update
from dist_specdec.protocol import Step
from dist_specdec.rank import capacity, recording
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.rank.loading import Rank
from dist_specdec.rank.round import Round
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import plan, random_ids, threaded
from tests.models import mtp_models, seq2seq_models
from tests.models.gemma4_models import random_assistant, random_gemma
from tests.models.oracles import WHOLE_ROWS, assert_matches
from tests.rank.node_logits import off_the_first_branch
from tests.rank.requests import DRAFTS
from tests.rank.shared_ranks import SharedRanks
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, expected_cases

pytestmark = pytest.mark.native

TWO = {"tp": 2, "attention_dp": 2}
TEXTS = [case["prompt_ids"] for case in expected_cases(GEMMA_HEAD)[:4]]
HOT = {"temperature": 4, "seed": 1}  # so that a random drafter is right at times


def run(engine, prompts, **params):
    """No step runs until all the prompts have arrived, so that every run has the same batches."""
    arrived, schedule = [], Scheduler.schedule

    def held_back(scheduler, *allowed):
        if len(scheduler.waiting) == len(prompts):
            arrived.append(True)
        return schedule(scheduler, *allowed) if arrived else Step()

    with patch.object(Scheduler, "schedule", held_back):
        return engine.generate_many(prompts, **{"max_tokens": 8} | WHOLE_ROWS | params)


def bits(results):
    return [result.logprobs for result in results]


def groups_used(ranks):
    return {each.attention_group for step in ranks.steps for each in step.admissions}


@cache
def plain_gemma():
    with threaded(GEMMA) as (engine, _):
        return bits(run(engine, TEXTS))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return mtp_models.family_maker(tmp_path_factory)


@pytest.fixture
def recorded_at_once(monkeypatch):
    """Even small rounds are recorded and divided. Yields each recording's rows and capacity."""
    sizes, real = set(), Round.__call__

    def watched(round_, tables):
        if tables.target and round_.kernels._call._recording:
            sizes.add((len(tables.target.batch), tables.target.batch.capacity))
        return real(round_, tables)

    monkeypatch.setattr(recording, "RECURRENCES", 0)
    monkeypatch.setattr(capacity, "_CPU_STEP_ROWS", 2)
    monkeypatch.setattr(Round, "__call__", watched)
    return sizes


@pytest.mark.parametrize("name", DRAFTS)
def test_every_drafter_proposes_as_on_one_rank_in_recorded_chains_and_trees(name, recorded_at_once):
    options = {"draft": DRAFTS[name], "chain": 3}
    with threaded(GEMMA, **options) as (engine, _):
        alone = run(engine, TEXTS, trace=True, logprobs=None)
    with threaded(GEMMA, SharedRanks, **options, **TWO) as (engine, ranks):
        chains = run(engine, TEXTS, trace=True)
        trees = run(engine, TEXTS, trace=True, tree=6)
        with_an_idle_group = run(engine, TEXTS[:1])
    assert bits(chains) == bits(trees) == plain_gemma()
    assert bits(with_an_idle_group) == plain_gemma()[:1]
    assert [result.trace for result in chains] == [result.trace for result in alone]
    assert off_the_first_branch(trees) and groups_used(ranks) == {0, 1}
    assert (16, 8) in recorded_at_once  # a round in which each group computed half the rows


def test_until_its_round_is_recorded_a_divided_pass_is_replayed(monkeypatch):
    calls, real = [], Caller._run
    monkeypatch.setattr(Caller, "_run", lambda *arguments: calls.append(1) or real(*arguments))

    def calls_into_c(step_rows):
        monkeypatch.setattr(capacity, "_CPU_STEP_ROWS", step_rows)
        calls.clear()
        assert bits(run(engine, TEXTS)) == plain_gemma()
        return len(calls)

    plain_gemma()
    with threaded(GEMMA, SharedRanks, max_batch_tokens=64, **TWO) as (engine, _):
        assert calls_into_c(step_rows=2) == calls_into_c(step_rows=64)


def test_shared_layers_and_their_assistant_follow_trees_with_fp8_kv(tmp_path):
    """The long prompt's rows stop before the shared layers, and the assistant repeats its heads."""
    target, draft = random_gemma("E2B", tmp_path / "e2b"), random_assistant("E2B", tmp_path / "a")
    prompts, fp8 = [random_ids(rows, rows) for rows in (90, 9, 33)], {"kv_cache_dtype": "float8"}
    with threaded(target, **fp8) as (engine, _):
        expected = bits(run(engine, prompts, **HOT))
    with threaded(target, SharedRanks, draft=draft, tp=6, attention_dp=2, **fp8) as (engine, _):
        results = run(engine, prompts, chain=2, tree=4, **HOT)
    assert bits(results) == expected
    assert any(any(result.stats.accepted) for result in results)


def test_prompt_scores_and_grammars_are_the_same_with_int4_weights():
    params = {"prompt_logprobs": 2, "logprobs": 2, "regex": "[a-z ]{30}", "ignore_eos": False}
    found = []
    for groups in {}, TWO | {"draft": GEMMA_HEAD, "chain": 2}:
        with threaded(CHECKPOINTS / "gemma4-tiny-int4", **groups) as (engine, _):
            results = run(engine, TEXTS, **params)
        found.append([(result.prompt_logprobs, result.logprobs) for result in results])
    assert found[0] == found[1]


def test_a_rank_that_dies_with_its_groups_kv_changes_no_logit(monkeypatch):
    with threaded(GEMMA, SharedRanks, draft=GEMMA_HEAD, chain=2, **TWO) as (engine, ranks):
        step = Rank.step

        def fatal(rank, message):
            if rank is ranks.ranks[1] and len(ranks.steps) == 3:
                ranks.die(1)
            return step(rank, message)

        monkeypatch.setattr(Rank, "step", fatal)
        assert bits(run(engine, TEXTS)) == plain_gemma()
        assert engine.status().restarts == 1


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 6, "attention_dp": 2},  # a rank sends several parts
        {"tp": 3, "attention_dp": 3, "draft_placement": "dedicated", "draft_tp": 1},
        {"tp": 4, "attention_dp": 2, "draft_tp": 1, "chain": "auto"},
    ],
    ids=str,
)
def test_any_groups_and_any_place_of_the_drafter_give_the_same_logits(options):
    with threaded(GEMMA, draft=GEMMA_HEAD, **{"chain": 3} | options) as (engine, ranks):
        results = run(engine, TEXTS)
    assert bits(results) == plain_gemma()
    assert groups_used(ranks) == set(range(options["attention_dp"]))
    assert any(any(result.stats.accepted) for result in results)


@pytest.mark.parametrize("placement", [{}, {"draft_placement": "dedicated"}], ids=str)
def test_padded_rounds_give_the_same_logits_and_all_ranks_capture_together(placement, monkeypatch):
    monkeypatch.setattr(Kernels, "capturable", True)
    monkeypatch.setattr(GraphPool, "capture", lambda _, program: program)
    monkeypatch.setattr(capacity, "_CPU_STEP_ROWS", 2)
    with threaded(GEMMA, draft=GEMMA_HEAD, chain=3, **TWO, **placement) as (engine, ranks):
        assert bits(run(engine, TEXTS + TEXTS[:1])) == plain_gemma() + plain_gemma()[:1]
        assert bits(run(engine, TEXTS, tree=5)) == plain_gemma()
    captures = {frozenset(bool(each.recording_s) for each in answers) for answers in ranks.answers}
    assert captures == {frozenset([False]), frozenset([True])}


@pytest.mark.parametrize(
    ("name", "modules", "options"),
    [
        ("deepseek_v32", 1, {"tp": 4, "attention_dp": 2, "expert_parallel": 2, "tree": 4}),
        ("deepseek_v3", 2, TWO),  # a module for each depth
        ("glm4_moe", 1, {"tp": 6, "attention_dp": 3}),  # biases, and more ranks than heads
    ],
)
def test_mtp_preemption_and_prefix_hits_give_the_same_logits(name, modules, options, family):
    target, stem = family(name, modules).folder, random_ids(17)
    prompts = [stem + random_ids(10, seed) for seed in range(options["attention_dp"] + 1)]
    with threaded(target) as (engine, _):
        expected = bits(run(engine, prompts, **HOT))
    options = options | {"method": "mtp", "chain": 2, "prefix_cache": True}
    one_sequence = plan(target, **options, max_seq_len=64, max_batch=1).kv_pools[0].bytes_on(0)
    with threaded(target, **options, kv_cache_memory=one_sequence) as (engine, _):
        results = run(engine, prompts, **HOT) + run(engine, prompts[1:2], **HOT)
    assert bits(results) == expected + expected[1:2]
    assert any(any(result.stats.accepted) for result in results)
    assert any(result.stats.cached_tokens for result in results)
    assert any(result.stats.preemptions for result in results)


def test_the_torch_kernels_give_transformers_logits_and_a_fingerprint_of_their_own(family):
    built, prints = family("deepseek_v32", 1), {}
    prompts = [random_ids(24, seed) for seed in range(3)]
    for kernels, groups in ("native", 1), ("native", 2), ("torch", 1), ("torch", 2):
        with threaded(built.folder, kernels=kernels, tp=2, attention_dp=groups) as (engine, _):
            prints[kernels, groups] = engine.status().fingerprint
            if (kernels, groups) == ("torch", 2):
                for result in run(engine, prompts, max_tokens=3):
                    assert_matches(result, built.target)
    assert prints["native", 1] == prints["native", 2] and prints["torch", 1] != prints["torch", 2]


def test_two_groups_serve_twice_the_latent_tokens_in_the_same_memory_a_rank(family):
    target, memory = family("deepseek_v3", 2).folder, 100_000
    prompts = [random_ids(40, seed) for seed in range(14)]

    def most_tokens_at_once(groups):
        options = {"tp": 2, "attention_dp": groups, "kv_cache_memory": memory}
        with threaded(target, **options) as (engine, ranks):
            results = run(engine, prompts, max_tokens=4)
        assert all(runner.pool.memory.nbytes <= memory for runner in ranks.runners.values())
        planned = estimate(ranks.plan, memory=1 << 40, bandwidth=1e9, context=44).batch
        assert planned == max(len(step.work) for step in ranks.steps)
        return max(sum(work.end for work in step.work) for step in ranks.steps), bits(results)

    (one, plain), (two, divided) = most_tokens_at_once(1), most_tokens_at_once(2)
    print(f"tokens at once: {one} and {two}")
    assert two >= 1.8 * one and divided == plain


def test_updated_weights_are_divided_as_the_first_ones_were():
    first = plan(GEMMA, draft=GEMMA_HEAD, **TWO)
    updated = plan_update(first, PromptEncoder(first), str(GEMMA), str(GEMMA_HEAD))
    for checkpoint in updated.target, updated.draft.checkpoint:
        assert checkpoint.manifest["layers.0.self_attn.q_proj.weight"].held_share(1, 2) == 1
        assert checkpoint.manifest["layers.0.mlp.up_proj.weight"].held_share(1, 2) < 1


def test_what_cannot_be_divided_is_refused_with_the_cause(family):
    with pytest.raises(ConfigError, match=r"attention_dp is 2.*Mamba"):
        plan(family("nemotron_h", 0).folder, **TWO)
    with pytest.raises(ConfigError, match=r"attention_dp is 2.*encoder"):
        plan(seq2seq_models.folder("t5"), **TWO)
    with pytest.raises(ConfigError, match=r"4 attention heads.*set tp to 8 or less"):
        plan(family("deepseek_v3", 2).folder, tp=10, attention_dp=2)

"""The scheduler with a KV pool for each attention group, over simulated ranks."""

from unittest.mock import patch

import pytest

from dist_specdec.config.caches import PAGE
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.planning.memory import kv_bytes, with_kv_memory
from tests.driver.simulation import Simulation, plain_output, plain_scores, simulated_plan
from tests.driver.test_scheduler import random_traffic, tokens

TWO = {"tp": 2, "attention_dp": 2}
ENDLESS = {"ignore_eos": True}


def groups_in(steps):
    return [each.attention_group for step in steps for each in step.admissions]


@pytest.mark.parametrize(
    ("drafter", "ranks"),
    [
        (None, {"tp": 3, "attention_dp": 3}),
        ("eagle3", TWO),
        ("model", TWO | {"draft": "simulated", "draft_tp": 1}),
    ],
)
def test_random_traffic_ends_with_plain_output_and_no_page_leaked_or_misused(drafter, ranks):
    """A drafter with both of the target's ranks is divided alike, unless it is dedicated."""
    results = []
    for seed in range(10):
        results += random_traffic(drafter, seed, **ranks)
    assert sum(result.stats.preemptions > 0 for result in results) > 1
    assert sum(result.stats.cached_tokens > 0 for result in results) > 5


def test_requests_go_to_the_least_loaded_group_and_usage_counts_all_groups():
    simulation = Simulation(simulated_plan(blocks=40, **TWO))
    simulation.submit(tokens(20 * PAGE), max_tokens=9, **ENDLESS)
    assert groups_in([simulation.step()]) == [0]
    assert simulation.scheduler.groups.usage == 20 / 80
    for seed in range(1, 5):
        simulation.submit(tokens(120, seed), max_tokens=9, **ENDLESS)
    assert groups_in([simulation.step()]) == [1, 1, 1, 0]


def test_lone_requests_take_turns_and_each_finds_its_prefix_again_in_a_busier_group():
    simulation = Simulation(simulated_plan(blocks=40, **TWO))
    prompts = [tokens(30 * PAGE + 1, seed) for seed in range(2)]  # one pool could not cache both
    for prompt in prompts:
        simulation.generate(prompt, max_tokens=1)
    for prompt in prompts:
        assert simulation.generate(prompt, max_tokens=1).stats.cached_tokens == 30 * PAGE
    simulation.submit(tokens(60, 2), max_tokens=50, **ENDLESS)
    assert groups_in([simulation.step()]) == [0]
    assert simulation.generate(prompts[0], max_tokens=1).stats.cached_tokens == 30 * PAGE


def test_a_prefix_that_all_requests_share_does_not_draw_them_all_to_one_group():
    simulation, stem = Simulation(simulated_plan(**TWO)), tokens(200)
    simulation.generate(stem, max_tokens=1)
    jobs = [simulation.submit(stem + tokens(5, n), max_tokens=30, **ENDLESS) for n in range(16)]
    chosen = groups_in(simulation.run())
    assert chosen[:4] == [0] * 4 and 6 <= chosen.count(0) <= 10
    assert sum(job.result.stats.cached_tokens > 0 for job in jobs) >= 12


def test_a_request_whose_prefix_is_in_a_full_group_starts_at_once_in_another():
    simulation, stem = Simulation(simulated_plan(blocks=20, **TWO)), tokens(18 * PAGE)
    simulation.submit(stem, max_tokens=20, **ENDLESS)
    simulation.step()
    job = simulation.submit(stem[: 10 * PAGE] + tokens(5 * PAGE, 1), max_tokens=1)
    assert groups_in([simulation.step()]) == [1]
    assert job.result.stats.cached_tokens == 0


def test_a_full_group_preempts_its_own_youngest_which_moves_to_a_group_with_room():
    simulation = Simulation(simulated_plan(blocks=20, prefix_cache=False, **TWO))
    lengths = [(100, 150), (130, 2), (100, 150), (3, 150)]  # in groups 0, 1, 0 and 1
    jobs = [
        simulation.submit(tokens(prompt, n), max_tokens=output, **ENDLESS)
        for n, (prompt, output) in enumerate(lengths)
    ]
    steps = [simulation.step() for _ in range(70)]
    assert groups_in(steps) == [0, 1, 0, 1, 1]
    assert [job.generation.stats.preemptions for job in jobs] == [0, 0, 1, 0]
    assert all(len(step.work) >= 3 for step in steps)  # it missed no step
    simulation.run()
    assert jobs[2].result.token_ids == plain_output(tokens(100, 2), 0, 150, ignore_eos=True)


@pytest.mark.parametrize("prompt_pages", [7, 15])  # it runs out while decoding, or at admission
def test_an_idle_group_drops_a_scattered_prefix_without_waiting_for_the_others(prompt_pages):
    options = {"windows": (16,) * 4 + (None,), "max_batch_tokens": 16, "max_seq_len": 16 * PAGE}
    [for_one_sequence] = simulated_plan(**options, **TWO, max_batch=1).kv_pools
    simulation = Simulation(simulated_plan(**options, **TWO, blocks=for_one_sequence.blocks))
    text = tokens(16 * PAGE)
    for shared in (1, 2, 3):  # each goes its own way, so the next cannot go on in its block
        simulation.generate(text[: shared * PAGE] + tokens(PAGE, shared), max_tokens=1)
    other = simulation.submit(tokens(20, 9), max_tokens=230, **ENDLESS)
    assert groups_in(simulation.step() for _ in range(20)) == [1]
    prompt = text[: prompt_pages * PAGE]
    result = simulation.generate(prompt, max_tokens=999, **ENDLESS)
    assert result.token_ids == plain_output(prompt, 0, len(text) - len(prompt), **ENDLESS)
    assert not (other.result or other.generation.stats.preemptions)


def test_a_group_looks_a_prompt_up_no_further_than_its_first_miss():
    simulation, stem = Simulation(simulated_plan(tp=4, attention_dp=4)), tokens(3 * PAGE)
    simulation.generate(stem, max_tokens=1)
    simulation.submit(stem + tokens(500 * PAGE, 1), max_tokens=1)
    with patch.object(PagePool, "find", autospec=True, side_effect=PagePool.find) as find:
        assert simulation.scheduler.schedule().work[0].start == len(stem)
    assert find.call_count == 4 + 2 * 3  # a miss in each group, and finding and holding each hit


def test_prompts_are_scored_in_every_group():
    simulation = Simulation(simulated_plan(max_batch_tokens=24, **TWO))
    prompts = [tokens(50, seed) for seed in range(3)]
    jobs = [simulation.submit(prompt, max_tokens=0, prompt_logprobs=0) for prompt in prompts]
    assert set(groups_in(simulation.run())) == {0, 1}
    assert [job.result.prompt_logprobs for job in jobs] == [*map(plain_scores, prompts)]


def test_an_undivided_drafter_on_a_target_rank_gets_memory_for_all_groups_sequences():
    narrow = {"draft": "simulated", "draft_tp": 1, "max_seq_len": 160, "max_batch": 64}
    plan = with_kv_memory(simulated_plan("model", **TWO, **narrow), 12_000)
    targets, drafters = plan.kv_pools
    assert (targets.copies, drafters.copies) == (2, 1)
    assert drafters.blocks == pytest.approx(2 * targets.blocks, abs=3)
    assert 11_500 < kv_bytes(plan, 0) <= 12_000

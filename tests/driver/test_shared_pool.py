"""Cache groups with unequal pages in one pool, under the real scheduler and simulated ranks."""

import pytest

from dist_specdec.config.caches import PAGE
from dist_specdec.driver.page_pool import PagePool
from tests.driver.simulation import Simulation, plain_output, simulated_plan
from tests.driver.test_scheduler import tokens

GEMMA_LIKE = (32,) * 5 + (None,)  # a block is one sliding page, or five full ones


def most_at_once(simulation, prompts, **params):
    jobs = [simulation.submit(prompt, ignore_eos=True, **params) for prompt in prompts]
    steps = simulation.run()
    assert not any(job.result.stats.preemptions for job in jobs)
    return max(len(step.work) for step in steps)


def test_the_same_memory_serves_many_short_sequences_and_then_one_long_one():
    plan = simulated_plan(windows=GEMMA_LIKE, blocks=60, max_batch_tokens=16 * PAGE)
    simulation = Simulation(plan)
    # 30 tokens take two sliding blocks and a full one.
    assert most_at_once(simulation, [tokens(20, n) for n in range(30)], max_tokens=10) == 60 // 3
    # A window and a chunk take 20 blocks, and the others hold five full pages each.
    assert plan.max_seq_len == (60 - 20) * 5 * PAGE
    assert most_at_once(simulation, [tokens(plan.max_seq_len - 10)], max_tokens=10) == 1


def test_a_drafter_on_ranks_of_its_own_takes_no_blocks_from_the_target():
    def longest(placement):
        return simulated_plan("model", blocks=40, draft_placement=placement).max_seq_len

    assert (longest("colocated"), longest("dedicated")) == (20 * PAGE, 40 * PAGE)


@pytest.mark.parametrize("older", [0, 1])
def test_the_longest_idle_prefix_is_evicted_for_whichever_group_needs_room(older):
    simulation = Simulation(simulated_plan(windows=(64,) * 2 + (None,), blocks=12))
    prompts = [tokens(4 * PAGE, n) for n in range(2)]  # each takes 4 + 2 blocks
    for prompt in (prompts[older], prompts[1 - older], tokens(4 * PAGE, 2)):
        simulation.generate(prompt, max_tokens=1)
    again = [[*prompts[1 - older], 1], [*prompts[older], 1]]
    assert [simulation.generate(p, max_tokens=1).stats.cached_tokens for p in again] == [64, 0]


def test_a_conversation_goes_on_in_the_block_where_its_last_turn_ended():
    simulation = Simulation(simulated_plan("model", windows=(None,) * 8, chain=2))
    for turn in range(1, 8):
        job = simulation.submit(tokens(turn * PAGE + 5), max_tokens=8, ignore_eos=True)
        simulation.step()
        simulation.step()  # the drafter follows a step behind
        (_, draft_table) = simulation.scheduler.running[0].tables
        assert len(set(draft_table.blocks)) == 1
        simulation.run()
        assert job.result.stats.cached_tokens == (turn - 1) * PAGE


@pytest.mark.parametrize("prompt_pages", [7, 15])  # it runs out while decoding, or at admission
def test_the_longest_sequence_fits_alone_after_a_prefix_that_many_requests_wrote(
    prompt_pages, monkeypatch
):
    drops = []
    evict_all = PagePool.evict_all
    monkeypatch.setattr(PagePool, "evict_all", lambda pool: drops.append(pool) or evict_all(pool))
    options = {"max_batch": 1, "max_batch_tokens": 16, "max_seq_len": 16 * PAGE}
    simulation = Simulation(simulated_plan(windows=(16,) * 4 + (None,), **options))
    text = tokens(16 * PAGE)
    for shared in (1, 2, 3):  # each goes its own way, so the next cannot go on in its block
        simulation.generate(text[: shared * PAGE] + tokens(PAGE, shared), max_tokens=1)
    assert not drops
    prompt = text[: prompt_pages * PAGE]
    result = simulation.generate(prompt, max_tokens=999, ignore_eos=True)
    assert result.token_ids == plain_output(prompt, 0, len(text) - len(prompt), ignore_eos=True)
    assert len(drops) == 1
    simulation.audit()


def test_no_prompt_is_admitted_into_the_blocks_that_a_drafter_is_about_to_take():
    simulation = Simulation(simulated_plan("eagle3", blocks=30, chain=1))
    # Each takes 10 blocks for the target, and 10 for the head a step later.
    assert most_at_once(simulation, [tokens(150, n) for n in range(2)], max_tokens=5) == 1

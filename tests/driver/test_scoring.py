"""Scoring prompts over simulated ranks: chunks, cache hits, preemption and restarts."""

import random

import pytest

from dist_specdec.config.caches import PAGE
from tests.driver.simulation import KINDS, Simulation, plain_output, plain_scores, simulated_plan
from tests.driver.test_scheduler import random_prompt, random_simulation, tokens

SCORE = {"prompt_logprobs": 0, "max_tokens": 0}


def mixed_traffic(drafter, seed):
    """Requests that score, generate, or do both or neither, on ranks that sometimes crash."""
    rng = random.Random(seed)
    simulation = random_simulation(rng, drafter)
    longest, jobs, rows_scored = simulation.plan.max_seq_len, [], 0
    for _ in range(20_000):
        if len(jobs) < 10 and rng.random() < 0.3:
            count, tops = rng.choice([0, 0, 1, 30]), rng.choice([0, 0, None])
            prompt = random_prompt(rng, jobs, min(longest - bool(count), 200))
            jobs.append(simulation.submit(prompt, max_tokens=count, prompt_logprobs=tops))
        if rng.random() < 0.01:
            simulation.crash()
        if simulation.scheduler.busy:
            rows_scored += sum(len(work.scored) for work in simulation.step().work)
            simulation.audit()
        elif len(jobs) == 10:
            break
    for job in jobs:
        params, prompt = job.generation.request.params, job.result.prompt_token_ids
        scores = None if params.prompt_logprobs is None else plain_scores(prompt)
        assert job.result.prompt_logprobs == job.deltas[0].prompt_logprobs == scores
        room = min(params.max_tokens, longest - len(prompt))
        assert job.result.token_ids == plain_output(prompt, 0, room)
    assert rows_scored == sum(len((job.result.prompt_logprobs or [])[1:]) for job in jobs)
    return [job.result for job in jobs]


@pytest.mark.parametrize("drafter", [None, *KINDS])
def test_every_prompt_token_is_scored_once_whatever_happens_to_its_request(drafter):
    results = [result for seed in range(12) for result in mixed_traffic(drafter, seed)]
    assert any(r.stats.preemptions and r.prompt_logprobs and not r.token_ids for r in results)
    assert any(result.stats.cached_tokens for result in results)


@pytest.mark.parametrize("windows", [(None,), (8, None), (20,)])
@pytest.mark.parametrize("drafter", [None, "eagle3"])
def test_a_prompt_that_fills_the_pool_can_be_scored(drafter, windows):
    simulation = Simulation(simulated_plan(drafter, windows, blocks=14, max_batch_tokens=16))
    prompt = tokens(min(simulation.plan.max_seq_len, 2000))
    result = simulation.generate(prompt, **SCORE)
    assert (result.finish_reason, result.prompt_logprobs) == ("length", plain_scores(prompt))


def test_a_preempted_prefill_resumes_on_the_pages_that_it_has_scored():
    simulation = Simulation(simulated_plan(max_batch_tokens=2 * PAGE + 3))
    job = simulation.submit(tokens(5 * PAGE), **SCORE)
    simulation.step()
    simulation.scheduler.preempt_one(sparing=())
    (work,) = simulation.step().work
    assert (work.start, work.scored.start) == (2 * PAGE, 2 * PAGE + 3)
    simulation.run()
    assert job.result.prompt_logprobs == plain_scores(tokens(5 * PAGE))


def test_a_request_that_ends_in_mid_prefill_has_no_scores():
    simulation = Simulation(simulated_plan(max_batch_tokens=8))
    job = simulation.submit(tokens(30), **SCORE)
    simulation.step()
    simulation.scheduler.end(job.generation, "cancelled")
    assert job.result.prompt_logprobs is job.deltas[0].prompt_logprobs is None

"""How `chain: auto` weighs trees, and drafts by confidence, on simulated costs."""

import random
from dataclasses import replace
from statistics import mean, median

import numpy as np
import pytest

from dist_specdec.confidence import CHOICES, Calibration, Prices
from dist_specdec.driver.speculation.calibration import Calibrator
from tests.driver.simulation import Costs, Noise, Simulation, simulated_plan
from tests.driver.test_chain import speed

# gemma4-31B on an H100: reading the weights takes 22 ms, in which it can multiply some 100 rows.
GPU = Costs(verify=22e-3, verify_row=0.15e-3, free_rows=96, draft=0.5e-3, draft_row=0.004e-3)
# SmolLM2-1.7B and the 135M on two cores.
CPU = Costs(verify=60e-3, verify_row=9e-3, free_rows=2, draft=5e-3, draft_row=0.3e-3)


def settled_steps(simulation, streams, rounds=60):
    """The second half of so many rounds of a batch, after which it is cancelled."""
    jobs = [simulation.submit([1 + n, 7], max_tokens=4000, ignore_eos=True) for n in range(streams)]
    steps = [simulation.step() for _ in range(rounds)]
    for job in jobs:
        simulation.scheduler.end(job.generation, "cancelled")
    return steps[rounds // 2 :]


@pytest.mark.parametrize("drafter", ["eagle3", "dflash"])
def test_on_a_gpu_auto_picks_a_tree_for_one_stream_and_shrinks_it_under_load(drafter):
    simulation = Simulation(simulated_plan(drafter, max_batch=64), 0.65, GPU, Noise(0))
    runs = [settled_steps(simulation, streams) for streams in (1, 8, 64, 1)]
    alone, few, many, again = (median(s.drafts / len(s.work) for s in steps) for steps in runs)
    assert min(alone, again) >= 31 > few >= 7 > many
    assert median(step.work[0].width for step in runs[0]) >= 4
    assert not any(step.prices for steps in runs for step in steps)


def test_on_a_gpu_auto_beats_every_chain_and_nearly_matches_the_best_tree():
    auto = speed("eagle3", "auto", 0.65, GPU, requests=8)
    assert auto >= 1.2 * max(speed("eagle3", n, 0.65, GPU, requests=8) for n in (4, 7, 15))
    assert auto >= 0.93 * max(speed("eagle3", n, 0.65, GPU, requests=8, tree=63) for n in (5, 9))


@pytest.mark.parametrize("slowness", [2, 3.5])
def test_one_slow_pass_of_the_drafter_at_a_new_size_does_not_put_it_to_rest(slowness):
    costs = Costs(verify=4e-3, verify_row=0.02e-3, free_rows=96, draft=0.6e-3, draft_row=0.002e-3)
    noise = Noise(0, jitter=0, stall_odds=0, setting_up=slowness)
    simulation = Simulation(simulated_plan("eagle3"), 0.65, costs, noise)
    assert median(step.drafts for step in settled_steps(simulation, 16, rounds=40)) >= 3 * 16


def test_a_batch_gives_its_rows_to_the_likeliest_drafts():
    simulation = Simulation(simulated_plan("dflash", max_batch=32), 0.65, GPU)
    settled_steps(simulation, 32, rounds=20)
    jobs = [simulation.submit([1 + n, 9], max_tokens=60, ignore_eos=True) for n in range(32)]
    step = [simulation.step() for _ in range(3)][-1]
    counts = [len(outcome.drafts) for outcome in simulation.last_result.outcomes]
    assert len(jobs) == len(counts) and sum(counts) == step.shared_drafts
    assert max(counts) >= min(counts) + 3


def test_tree_0_keeps_auto_to_chains():
    simulation = Simulation(simulated_plan("eagle3", tree=0), 0.65, GPU)
    assert {step.work[0].width for step in settled_steps(simulation, 1)} == {1}


def test_fixed_trees_shrink_to_the_rows_that_a_pass_has_room_for():
    simulation = Simulation(simulated_plan("eagle3", max_batch=8, chain=8, tree=63), 0.65, GPU)
    drafts = [settled_steps(simulation, streams, 4)[-1].work[0].drafts for streams in (2, 4, 8)]
    assert drafts == [63, 32, 16]


@pytest.mark.parametrize("accuracy", [0.7, 0.8])
def test_on_a_cpu_stopping_by_confidence_beats_every_fixed_chain(accuracy):
    best = max(speed("model", chain, accuracy, CPU) for chain in range(6))
    assert speed("model", "auto", accuracy, CPU, stops=True, tree=0) > best


@pytest.mark.parametrize(("halving", "stops"), [(0.5e-3, True), (6e-3, False)])
def test_rounds_stop_by_themselves_only_if_deciding_takes_little_of_them(halving, stops):
    simulation = Simulation(simulated_plan("model"), 0.7, replace(CPU, halving=halving), stops=True)
    steps = [step for step in settled_steps(simulation, 1) if step.drafts]
    assert len(steps) > 20 and {step.searches for step in steps} == {stops}


def test_a_useless_drafter_costs_almost_nothing_where_rounds_stop_by_themselves():
    assert speed("model", "auto", 0, CPU, stops=True) >= 0.97 * speed("model", 0, 0, CPU)


def warmed_up(drafter, chain="auto"):
    """A CPU on which a draft model reads a prompt at a tenth of the target's cost."""
    plan = simulated_plan(drafter, chain=chain)
    simulation = Simulation(plan, 0.7, replace(CPU, draft_row=0.9e-3), stops=True)
    for seed in range(3):
        simulation.generate([1 + seed] * 200, max_tokens=200, ignore_eos=True)
    return simulation


def seconds_to_answer(simulation, prompt_tokens, max_tokens):
    began = simulation.clock
    result = simulation.generate([5] * prompt_tokens, max_tokens=max_tokens, ignore_eos=True)
    return simulation.clock - began, result


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    auto, result = seconds_to_answer(warmed_up("model"), 1500, 20)
    plain, _ = seconds_to_answer(warmed_up("model", chain=0), 1500, 20)
    drafted, _ = seconds_to_answer(warmed_up("model", chain=2), 1500, 20)
    assert not result.stats.reached and auto == pytest.approx(plain) and auto < 0.97 * drafted


def test_a_draft_model_reads_a_long_prompt_that_recurs():
    simulation = warmed_up("model")
    first, second = (seconds_to_answer(simulation, 1500, 20)[1] for _ in range(2))
    assert first.stats.tau == 1 and second.stats.tau > 1.5


@pytest.mark.parametrize(
    ("drafter", "prompt_tokens", "max_tokens"),
    [("model", 1500, 300), ("model", 100, 20), ("eagle3", 1500, 20)],
)
def test_a_drafter_reads_the_prompt_if_the_answer_repays_it_or_it_must(
    drafter, prompt_tokens, max_tokens
):
    _, result = seconds_to_answer(warmed_up(drafter), prompt_tokens, max_tokens)
    assert result.stats.tau > 1.5


def test_drafts_are_verified_and_drafted_only_as_far_as_they_pay():
    prices = Prices(rows=[0, 0.1, 0.2, 0.9, 0.9], draft_pass=0.1, onward=0.8)
    assert prices.best_count([0.9, 0.5, 0.4]) == 2
    assert prices.best_count([0.9, 0.5, 0.4, 0.4, 0.4]) == 4  # two rows for the price of one
    assert prices.best_count([0.05]) == 0
    assert prices.pass_pays([0.5], [0.5]) and not prices.pass_pays([0.2], [0.2])


@pytest.mark.parametrize("error", [0.4, 1.5])
def test_the_fitted_chances_are_those_observed(error):
    """The drafter's logits are the target's plus normal errors, which the model does not assume."""
    rng, calibrator = np.random.default_rng(0), Calibrator()
    predicted, hits = [], []
    for _ in range(3000):
        truth = rng.normal(0, rng.uniform(1, 5), 200)
        guess = truth + rng.normal(0, error, 200)
        ids = np.argsort(-guess)[:CHOICES].tolist()
        winner = ids.index(truth.argmax()) if truth.argmax() in ids else CHOICES
        predicted.append(calibrator.by_depth[0].chances(guess[ids].tolist())[0])
        hits.append(winner == 0)
        calibrator.observe(0, guess[ids].tolist(), winner)
    pairs = sorted(zip(predicted[500:], hits[500:], strict=True))
    for fifth in (pairs[start : start + 500] for start in range(0, 2500, 500)):
        chances, outcomes = zip(*fifth, strict=True)
        assert mean(chances) == pytest.approx(mean(outcomes), abs=0.07)


def test_the_fit_stays_finite_on_odd_scores():
    rng, calibrator = random.Random(0), Calibrator()
    odd = [[0] * 8, [3] + [-np.inf] * 7, [-np.inf] * 8, [np.inf] * 8, [1e30] + [-1e30] * 7]
    for _ in range(2000):
        calibrator.observe(rng.randrange(16), rng.choice(odd), rng.choice([0, 0, 7, CHOICES]))
    for calibration in calibrator.by_depth:
        assert isinstance(calibration, Calibration) and calibration.sharpness > 0
        assert all(0 <= sum(calibration.chances(scores)) <= 1 + 1e-9 for scores in odd)

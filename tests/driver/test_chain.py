"""`chain: auto` on simulated costs and a simulated clock."""

import math

import pytest

from dist_specdec.driver.speculation import cost
from tests.builders import dictate_chains, local
from tests.driver.simulation import Costs, Noise, Simulation, plain_output, simulated_plan
from tests.models.oracles import proposals
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

DRAFTERS = ["eagle3", "model", "dflash"]
CHEAP_ROWS = Costs()
DEAR_ROWS = Costs(verify=4e-3, verify_row=1e-3, draft=0.5e-3, draft_row=0.1e-3)


def speed(
    drafter, chain, accuracy, costs, streams=1, requests=12, noise=None, stops=False, tree=None
):
    plan = simulated_plan(drafter, chain=chain, tree=tree)
    simulation = Simulation(plan, accuracy, costs, noise, stops)
    tokens = 100 if streams == 1 else 40
    for wave in range(requests):
        for stream in range(streams):
            simulation.submit([1 + wave, 1 + stream] * 20, max_tokens=tokens, ignore_eos=True)
        simulation.run()
    return requests * streams * tokens / simulation.clock


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("costs", [CHEAP_ROWS, DEAR_ROWS], ids=["cheap rows", "dear rows"])
@pytest.mark.parametrize("accuracy", [0.3, 0.5, 0.7, 0.9])
def test_auto_nearly_matches_the_best_fixed_chain(drafter, costs, accuracy):
    best = max(speed(drafter, chain, accuracy, costs) for chain in (0, 1, 2, 3, 4, 6, 9))
    assert speed(drafter, "auto", accuracy, costs) >= 0.95 * best


def share_of_best_under_noise(costs, accuracy):
    """Auto's speed over the best fixed chain's, for each of a few seeds."""
    best = max(speed("eagle3", chain, accuracy, costs) for chain in (0, 1, 2, 3, 4, 6, 9))
    return [speed("eagle3", "auto", accuracy, costs, noise=Noise(seed)) / best for seed in range(4)]


@pytest.mark.parametrize("costs", [CHEAP_ROWS, DEAR_ROWS], ids=["cheap rows", "dear rows"])
@pytest.mark.parametrize("accuracy", [0.5, 0.8])
def test_auto_stays_near_the_best_fixed_chain_when_timings_are_noisy(costs, accuracy):
    assert min(share_of_best_under_noise(costs, accuracy)) >= 0.96


@pytest.mark.parametrize(
    ("constant", "disabled"),
    [("_MAX_RATIO", math.inf), ("_WARM_UP_PASSES", 1)],
    ids=["stalls", "slow first passes"],
)
def test_noise_misleads_auto_without_the_guard_against_it(constant, disabled, monkeypatch):
    monkeypatch.setattr(cost, constant, disabled)
    assert min(share_of_best_under_noise(DEAR_ROWS, 0.5)) < 0.96


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_useless_drafter_costs_almost_nothing(drafter):
    assert speed(drafter, "auto", 0, CHEAP_ROWS) >= 0.97 * speed(drafter, 0, 0, CHEAP_ROWS)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_batch_that_is_bound_by_arithmetic_decodes_plainly(drafter):
    costs = Costs(verify=4e-3, verify_row=1e-3, draft=0.5e-3, draft_row=0.02e-3)
    auto, plain = (speed(drafter, chain, 0.7, costs, 32, 3) for chain in ("auto", 0))
    assert auto >= 0.97 * plain


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_auto_backs_off_when_acceptance_collapses_and_returns_when_it_recovers(drafter):
    """The simulated ranks check that a resting drafter has every row that a proposal reads."""
    simulation = Simulation(simulated_plan(drafter, chain="auto"), 0.8)
    job = simulation.submit([5, 6, 7], max_tokens=2000, ignore_eos=True)

    def late_chains(accuracy):
        simulation.ranks.accuracy = accuracy
        return [simulation.step().work[0].chain for _ in range(200)][-60:]

    assert min(late_chains(0.8)) >= 2
    assert sum(late_chains(0.0)) <= 4
    assert min(late_chains(0.8)) >= 2
    simulation.run()
    assert job.result.token_ids == plain_output([5, 6, 7], 0, 2000, ignore_eos=True)
    assert simulation.ranks.most_taps <= 64 + 17


@pytest.mark.parametrize("drafter", ["eagle3", "model"])
def test_auto_returns_when_a_drafter_that_was_slow_speeds_up(drafter):
    simulation = Simulation(simulated_plan(drafter, chain="auto"), 0.7, Costs(draft=12e-3))
    slow = [simulation.generate([5, n], max_tokens=100, ignore_eos=True) for n in (6, 7)]
    simulation.ranks.costs = Costs(draft=2e-3)
    results = [simulation.generate([n, 9], max_tokens=200, ignore_eos=True) for n in range(1, 16)]
    assert slow[-1].stats.tau < 1.1 and results[-1].stats.tau > 1.5


@pytest.mark.parametrize(
    "draft", [CHECKPOINTS / "gemma4-tiny-int4", GEMMA_HEAD], ids=["model", "eagle3"]
)
@pytest.mark.native
def test_a_drafter_that_rested_proposes_what_an_uninterrupted_one_does(draft, monkeypatch):
    """Rests of 6 and 150 rounds: within the lag that may wait, and through two flushes.

    Only a rejection brings the two runs' rounds in step. So it samples, and the draft model is a
    coarse copy of the target, which is often wrong on any processor.
    """
    script = iter([2] * 5 + [0] * 6 + [2] * 5 + [0] * 150 + [2] * 300)
    dictate_chains(monkeypatch, script)
    params = {"max_tokens": 260, "ignore_eos": True, "trace": True}
    params |= {"temperature": 1, "seed": 0}
    with local(GEMMA, draft=draft, dtype="bfloat16") as engine:
        rested, steady = (engine.generate("A class", chain=c, **params) for c in ("auto", 2))
    assert rested.token_ids == steady.token_ids
    ours, theirs = proposals(rested), proposals(steady)
    shared = [known for known in ours if ours[known] and known in theirs]
    assert len([known for known in shared if known > len(rested.prompt_token_ids) + 170]) >= 10
    assert all(ours[known] == theirs[known] for known in shared)

"""The warning for a drafter that has stopped being right."""

import pytest

from tests.driver.simulation import Simulation, simulated_plan


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "collapsed" in record.getMessage()]


@pytest.mark.parametrize("chain", [3, "auto"])
def test_a_drafter_that_fails_past_its_training_length_is_reported_once(chain, caplog):
    simulation = Simulation(simulated_plan("eagle3", chain=chain))
    for request in range(8):
        job = simulation.submit([1 + request], max_tokens=511, ignore_eos=True)
        while not job.result:
            simulation.ranks.accuracy = 0.7 if len(job.generation.tokens) < 64 else 0.03
            simulation.step()
    (message,) = warnings(caplog)
    assert int(message.split("contexts of ")[1].split()[0]) >= 64


@pytest.mark.parametrize(("accuracy", "expected"), [(0, 1), (0.3, 0), (0.8, 0)])
def test_a_modest_drafter_is_not_reported_but_a_useless_one_is(accuracy, expected, caplog):
    simulation = Simulation(simulated_plan("model", chain=2), accuracy)
    for request in range(10):
        simulation.generate([1 + request], max_tokens=400, ignore_eos=True)
    assert len(warnings(caplog)) == expected

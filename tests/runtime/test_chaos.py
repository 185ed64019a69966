"""A random rank is killed or paused at a random moment, and no stream can tell.

DIST_SPECDEC_CHAOS_RUNS sets the number of seeds. The phases and layouts take turns, so that a few
seeds cover several; the rank, the fault and the moment within the phase are drawn.
"""

import os
import random
import time

import pytest

from tests.runtime.faults import (
    DEDICATED,
    PROMPTLY,
    STEP_TIMEOUT,
    TOKENS,
    Newcomers,
    Workload,
    alive,
    engine_with,
    eventually,
    inflict,
    undisturbed,
)

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]

RUNS = int(os.environ.get("DIST_SPECDEC_CHAOS_RUNS", "3"))
PHASES = ["loading", "prefill", "decoding", "starting"]
LAYOUTS = [(2, {}), (3, DEDICATED), (2, {"draft_tp": 1})]  # with their numbers of ranks


@pytest.mark.parametrize("seed", range(RUNS))
def test_output_survives_a_random_fault(seed):
    expected, chance = undisturbed(), random.Random(seed)
    phase, (world, layout) = PHASES[seed % len(PHASES)], LAYOUTS[seed % len(LAYOUTS)]
    fault, victim = chance.choice(["kill", "suspend"]), chance.randrange(world)
    newcomers = Newcomers()
    with engine_with(wait=False, step_timeout=STEP_TIMEOUT, max_restarts=1, **layout) as engine:
        workload = Workload(engine)
        rank = eventually(lambda: newcomers.named("RankActor")[victim:])[0]
        if phase == "starting":
            time.sleep(chance.uniform(0, 0.5))
        elif phase == "loading":  # from the handshake through group formation to the weights
            newcomers.first("RankActor.serve")
            time.sleep(chance.uniform(0, 0.1))
        elif phase == "prefill":  # of the later streams
            workload.read(chance.randrange(4))
        else:
            workload.read(7, tokens=chance.randrange(2, TOKENS // 3))
        inflict(fault, rank)
        print(f"{fault} process {victim} of {world} in phase {phase}")

        assert workload.finish() == expected
        assert engine.status().restarts == 1
        if phase in ("prefill", "decoding"):  # it struck requests that were under way
            assert any(stream.result.stats.preemptions for stream in workload.streams)
        eventually(lambda: not alive([rank]), PROMPTLY)

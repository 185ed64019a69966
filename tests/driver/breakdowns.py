"""The real `Driver` over simulated ranks that break on demand, on a simulated clock."""

import copy
import random
import threading
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dist_specdec.config.request import make_request
from dist_specdec.driver import loop
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.driver.ledger import Ledger
from dist_specdec.protocol import Work
from dist_specdec.results import RankInfo
from tests.driver.simulated_search import VOCAB
from tests.driver.simulation import SimulatedRanks, plain_output

STEP_S = 0.02
PATIENCE = 60  # real seconds, for what takes a fraction of one


class Row(NamedTuple):
    """One sequence in a step. Tests know their requests by their seeds; the canary's is 0."""

    seed: int
    work: Work

    def touches(self, position):
        return self.work.start <= position < self.work.end + self.work.drafts


def died():
    return RankLost("rank 1 died", [1])


def raised():
    return RankLost("rank 1 failed: IndexError()", [1], raised=True)


class Clock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = time = monotonic


class KeptLedger(Ledger):
    """A ledger that outlives its drivers. `replica()` is that of another replica of its engine."""

    def __init__(self):
        super().__init__()
        self.saved = None
        self._crashers = []

    def replica(self):
        other = copy.copy(self)
        other.saved = None
        return other

    def inherited_restarts(self):
        return copy.copy(self.saved)

    def save_restarts(self, restarts):
        self.saved = copy.copy(restarts)

    def add_crasher(self, crasher):
        self._crashers.append(crasher)

    def crashers(self):
        return self._crashers


class BreakingRanks:
    """The driver's `Ranks`. `fault(rows)` and `load_fault()` give the `RankLost` to raise, if any.

    `reports` has what each rank says of itself at its next start, by rank and field.
    """

    replaceable = True

    def __init__(self, plan, clock):
        self._ranks = SimulatedRanks(plan)
        self._clock = clock
        self._seeds = {}  # by slot
        self.fault = lambda rows: None
        self.load_fault = lambda: None
        self.reports = {0: {}, 1: {}}
        self.may_load, self.may_step = threading.Event(), threading.Event()
        self.steps = []  # the rows of each that was finished
        self.starts = self.stops = self.age = 0  # `age` is the steps since the last start

    def start(self, progress):
        while not self.may_load.wait(0.01):
            progress(0.0)
        self.starts += 1
        if lost := self.load_fault():
            raise lost
        self._ranks.wipe()
        self.age = 0
        return self.switch_weights(False)

    def step(self, step, meanwhile):
        meanwhile()
        assert self.may_step.wait(PATIENCE)
        self._seeds |= {admission.slot: admission.sampling.seed for admission in step.admissions}
        rows = [Row(self._seeds[work.slot], work) for work in step.work]
        self._clock.now += STEP_S
        if lost := self.fault(rows):
            raise lost
        self.steps.append(rows)
        self.age += 1
        return self._ranks.step(step)

    def stage_weights(self, served, updated):
        return None

    def switch_weights(self, to_staged):
        self._ranks.wipe()
        return [
            replace(RankInfo(rank, "target", f"node{rank}", 1, "cuda", "triton", 1, 0), **report)
            for rank, report in self.reports.items()
        ]

    def stop(self):
        self.stops += 1

    def silent(self):
        return []

    def _nothing(self, *arguments):
        pass

    use_variant = restart_on = check = drop = _nothing


@dataclass
class Call:
    """A submitted request, and what its client has received."""

    prompt: list
    seed: int
    max_tokens: int
    deltas: list = field(default_factory=list)
    times: list = field(default_factory=list)  # of those, on the simulated clock
    over: threading.Event = field(default_factory=threading.Event)
    cancel = None

    @property
    def error(self):
        assert self.over.wait(PATIENCE)
        return getattr(self.deltas[-1], "error", None)

    @property
    def is_unchanged(self):
        """Whether it ends well, with each of the simulated target's tokens delivered once."""
        expected = plain_output(self.prompt, self.seed, self.max_tokens, ignore_eos=True)
        return not self.error and [t for each in self.deltas for t in each.token_ids] == expected


class Rig:
    """A driver and its `BreakingRanks`, which load and step once `go` is called."""

    def __init__(self, plan, clock, ledger):
        self.clock = clock
        self.ranks = BreakingRanks(plan, clock)
        self.driver = loop.Driver(plan, self.ranks, ledger)
        self.status = self.driver.status

    def go(self):
        self.ranks.may_load.set()
        self.ranks.may_step.set()
        return self

    def submit(self, seed, max_tokens=40, prompt=None, length=20, **params):
        prompt = prompt or random.Random(seed).choices(range(1, VOCAB), k=length)
        call = Call(prompt, seed, max_tokens)

        def deliver(delta):
            call.deltas.append(delta)
            call.times.append(self.clock.now)
            if delta.result:
                call.over.set()

        params |= {"seed": seed, "max_tokens": max_tokens, "ignore_eos": True}
        request = replace(make_request(prompt, params), streams=True)
        call.cancel = self.driver.submit(request, deliver)
        return call

    def lose_once(self):
        """Run a request whose first step kills a rank."""
        faults = [died()]
        self.ranks.fault = lambda rows: faults.pop() if faults else None
        return self.submit(1)

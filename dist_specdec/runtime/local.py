"""The driver and its only rank in the caller's process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from dist_specdec.config.plan import Plan
from dist_specdec.driver.loop import Driver, DriverApi
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.loading import Rank, choose_device
from dist_specdec.results import RankInfo


class LocalRanks:
    replaceable = False

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        self._rank: Rank | None = None

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        options = self._plans[0].options
        if options.threads:
            torch.set_num_threads(options.threads)
        self._rank = Rank(self._plans, 0, choose_device(options.device), None, progress)
        return [self._rank.info]

    def step(self, step: Step) -> StepResult:
        assert self._rank
        return self._rank.step(step)

    def check(self) -> None:
        pass

    def silent(self) -> list[int]:
        return []

    def stop(self) -> None:
        self._rank = None


def open_driver(plans: Sequence[Plan], stack: ExitStack) -> DriverApi:
    driver = Driver(plans, LocalRanks(plans))
    stack.callback(driver.close)
    return driver

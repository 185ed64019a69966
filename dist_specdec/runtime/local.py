"""The local runtime: the driver and its only rank in the caller's process."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi, RankLost
from dist_specdec.driver.loop import Driver
from dist_specdec.errors import Error
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank.loading import Rank, choose_device
from dist_specdec.results import RankInfo


class LocalRanks:
    """The driver's `Ranks` when the only rank is an object that it calls directly.

    There is no link, so there is no heartbeat, deadline or restart either.
    """

    replaceable = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rank: Rank | None = None

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        options = self._plan.options
        if options.threads:
            torch.set_num_threads(options.threads)
        self._rank = Rank(self._plan, 0, choose_device(options.device), None, progress)
        return [self._rank.info]

    def step(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        assert self._rank
        meanwhile()  # first, since this thread does the rank's work too
        return self._rank.step(step)

    def use_variant(self, index: int) -> None:
        assert self._rank
        self._rank.use_variant(index)

    def stage_weights(self, served: Plan, updated: Plan) -> Error | None:
        assert self._rank
        return self._rank.stage_weights(served, updated)

    def switch_weights(self, to_staged: bool) -> list[RankInfo]:
        assert self._rank
        self._rank.switch_weights(to_staged)
        return [self._rank.info]

    def restart_on(self, plan: Plan) -> None:
        pass

    def check(self) -> None:
        pass

    def silent(self) -> list[int]:
        return []

    def drop(self, lost: RankLost) -> None:
        self.stop()

    def stop(self) -> None:
        self._rank = None


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Start loading an engine in this process. Closing `stack` stops it."""
    driver = Driver(plan, LocalRanks(plan))
    stack.callback(driver.close)
    return driver

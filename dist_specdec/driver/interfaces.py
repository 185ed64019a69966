"""The driver's two sides: what clients may ask of it, and what it asks of a runtime's ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver
from dist_specdec.errors import EngineError, Error
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import RankInfo, Status

Cancel = Callable[[], None]  # ends a submitted request; harmless once it has finished


@dataclass(frozen=True)
class Ticket:
    """What a `Driver` gives for a request that it accepts. Calling it cancels the request."""

    cancel: Cancel
    prompt: list[int]  # as token ids

    def __call__(self) -> None:
        self.cancel()


class RankLost(EngineError):
    """A rank died, hung or raised. The message names it.

    `ranks` are those at fault, or none if that is unknown. `raised` says that one raised an
    exception in a step, and neither died nor fell silent.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), raised: bool = False) -> None:
        super().__init__(message)
        self.ranks = frozenset(ranks)
        self.raised = raised


class Ranks(Protocol):
    """All of an engine's ranks, as a runtime provides them to the `Driver`.

    Any call but `drop` and `stop` may raise `RankLost`.
    """

    replaceable: bool  # `start` works again after `drop` or `stop`

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        """Start whichever ranks are missing, and wait until all are ready, with empty caches.

        `progress` hears the share of loading that is done. It raises once the driver is closing,
        so every long wait calls it, a step's included.
        """

    def step(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        """Send `step` to every rank, call `meanwhile`, and wait for the result."""

    def use_variant(self, index: int) -> None:
        """Run the steps that follow under this one of `Plan.variants`."""

    def stage_weights(self, served: Plan, updated: Plan) -> Error | None:
        """Have every rank read the weights that `updated` changes. Returns the first refusal.

        `switch_weights` must follow either way. Both report to `start`'s `progress`.
        """

    def switch_weights(self, to_staged: bool) -> list[RankInfo]:
        """Have every rank serve the staged weights, or else the old ones, with empty caches.

        Returns what they then say of themselves, as `start` does.
        """

    def restart_on(self, plan: Plan) -> None:
        """Have any later `start` load this plan's weights."""

    def check(self) -> None:
        """Raise `RankLost` if a rank has gone. The driver asks while it is idle."""

    def drop(self, lost: RankLost) -> None:
        """End the lost ranks, or all if that is not enough. `start` or `stop` comes next."""

    def stop(self) -> None:
        """End all ranks."""

    def silent(self) -> list[int]:
        """Ranks that seem frozen but are not yet given up. Any thread may ask."""


class DriverApi(Protocol):
    """A driver as its clients see it, in this process or another. All of it is thread-safe."""

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        """Queue a request, or refuse it at once by raising.

        `deliver` then gets its deltas, the last of them with a result.
        """

    def status(self) -> Status: ...

    def plan(self) -> Plan: ...

    def use_variant(self, index: int) -> None:
        """Run later requests under this one of `Plan.variants`. None may be open."""

    def update_weights(self, target: str | None, draft: str | None) -> None:
        """Serve other weights, each an absolute folder or a hub id. See `Engine.update_weights`."""

    def wait_until_ready(self, timeout: float) -> bool:
        """Whether the ranks loaded within `timeout` seconds. Raises what made the start fail."""

    def close(self) -> None: ...

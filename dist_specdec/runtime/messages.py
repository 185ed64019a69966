"""Every message that crosses a link, with a union type for each direction.

Messages are pickled, so both ends must define them alike. Raise `LINK_FORMAT` with any change to
them or to the classes that they carry: two checkouts can differ and still name the same release.
"""

from dataclasses import dataclass

from dist_specdec.config.plan import Edition, Plan
from dist_specdec.config.request import Request
from dist_specdec.errors import Error
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import Delta, RankInfo, Status

LINK_FORMAT = 8


# On both links, towards the user.


@dataclass(frozen=True)
class Notice:
    """A warning from a process whose log the user does not see."""

    text: str


# From the driver to a rank.


@dataclass(frozen=True)
class Load:
    """The first message: all ranks have been reached, so join them, load, and answer `Ready`."""


@dataclass(frozen=True)
class UseVariant:
    """Run the steps that follow under this one of `Plan.variants`. It gets no answer."""

    index: int


@dataclass(frozen=True)
class StageWeights:
    """Read the weights that `updated` changes, and answer `Staged`. `SwitchWeights` comes next."""

    served: Plan
    updated: Plan


@dataclass(frozen=True)
class SwitchWeights:
    """Serve the staged weights, or else the old ones, and answer `Ready`."""

    to_staged: bool


@dataclass(frozen=True)
class Ping:
    """Asks an idle rank for a `Heartbeat`."""


@dataclass(frozen=True)
class Goodbye:
    """The driver is closing in good order. A link that ends without this has lost its driver."""


ToRank = Load | Step | UseVariant | StageWeights | SwitchWeights | Ping | Goodbye


# From a rank to the driver.


@dataclass(frozen=True)
class Heartbeat:
    """The rank is alive. It sends these while it loads or steps, and one for each `Ping`."""

    loaded: float  # the share of its weights that it has read


@dataclass(frozen=True)
class Ready:
    """The rank has loaded, and waits for steps."""

    info: RankInfo


@dataclass(frozen=True)
class Staged:
    """The rank has read the new weights, or else says why not. It can still go back to the old."""

    refusal: Error | None


@dataclass(frozen=True)
class Refused:
    """The rank raised one of the package's errors. The user must mend it; a restart would not."""

    error: Error


@dataclass(frozen=True)
class Crashed:
    """The rank raised anything else, perhaps because a peer was lost. It serves nothing further."""

    reason: str


FromRank = StepResult | Heartbeat | Ready | Staged | Refused | Crashed | Notice


# From a client to the driver: calls of the methods of `DriverApi`. The client numbers its calls,
# and each gets one `Returned` or `Raised` with the same `call_id`.


@dataclass(frozen=True)
class Submit:
    """Start a request, and return its prompt's token ids. Its `Output`s may overtake those."""

    call_id: int
    request: Request


@dataclass(frozen=True)
class GetStatus:
    """Returns the engine's `Status`."""

    call_id: int


@dataclass(frozen=True)
class GetPlan:
    """Returns the `Plan` in force."""

    call_id: int


@dataclass(frozen=True)
class SelectVariant:
    """Run later requests under this one of `Plan.variants`."""

    call_id: int
    index: int


@dataclass(frozen=True)
class UpdateWeights:
    """Returns once the engine serves these weights, each an absolute folder or a hub id."""

    call_id: int
    target: str | None
    draft: str | None


@dataclass(frozen=True)
class CancelRequest:
    """End the request that the `Submit` with this id started. It is no call, and gets no answer."""

    call_id: int


Call = Submit | GetStatus | GetPlan | SelectVariant | UpdateWeights
FromClient = Call | CancelRequest


# From the driver to a client.

ReturnValue = Status | Plan | list[int] | None


@dataclass(frozen=True)
class Returned:
    """A call succeeded."""

    call_id: int
    value: ReturnValue


@dataclass(frozen=True)
class Raised:
    """A call failed."""

    call_id: int
    error: Error


@dataclass(frozen=True)
class Output:
    """The next delta of a submitted request."""

    call_id: int
    delta: Delta


@dataclass(frozen=True)
class Report:
    """How the driver is. It sends one to a new client, on any change of state, and regularly."""

    status: Status
    started: bool  # the replica's first start is over, for better or worse
    failure: Error | None  # why it has failed or closed
    edition: Edition  # of the weights that it serves
    step_timeout: float


ToClient = Output | Returned | Raised | Report | Notice

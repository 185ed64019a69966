"""The messages between the driver and the ranks: token ids and lengths, never tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dist_specdec.results import Logprob

NO_DRAFT = -1  # fills the end of a chain that a drafter cut short


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a sequence turns logits into a token."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    banned: tuple[int, ...] = ()  # may not be sampled at positions below `banned_until`
    banned_until: int = 0
    logprobs: int | None = None
    # The dictated output, which only ranks with `Plan.teacher_forcing` read: see rank/forcing.py.
    forced_tokens: tuple[int, ...] = ()

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and bool(self.top_k or self.top_p < 1 or self.min_p)


@dataclass(slots=True)
class Admission:
    """A sequence takes over a slot."""

    slot: int
    prompt_len: int
    sampling: Sampling
    source: Sequence[int] = ()  # for an encoder; the prompt is then only the decoder's start


@dataclass(slots=True)
class NewPages:
    """Pages for one slot's block table in one cache group, from entry `first` on."""

    group: int
    slot: int
    first: int
    pages: list[int]


@dataclass(slots=True)
class Work:
    """One sequence's part of a step.

    `start` is the accepted length. Rows from there on are overwritten, which is the whole trim.
    """

    slot: int
    new_tokens: list[int]  # committed since the ranks last heard of this sequence
    start: int  # the target reads committed tokens [start, end), then the drafts
    end: int
    samples: bool  # false for a prefill chunk that is not the last
    drafting: bool = False  # the drafter follows this sequence, perhaps at a lag
    draft_start: int = 0  # it first catches up on its rows [draft_start, draft_end)
    draft_end: int = 0
    chain: int = 0  # drafts that it is to propose
    scratch: int = 0  # rows past `draft_end` that it may write while it does
    given: Sequence[int] = ()  # the driver's own drafts, in place of a chain
    masks: Sequence[bytes] = ()  # by depth, a bit for each token that may be sampled

    @property
    def drafts(self) -> int:
        return self.chain + len(self.given)

    @property
    def rows(self) -> int:
        return self.end - self.start + self.drafts


@dataclass(slots=True)
class Step:
    admissions: list[Admission] = field(default_factory=list)
    pages: list[NewPages] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    verifies: bool = True  # false for the first half of a round, which only proposes


@dataclass(slots=True)
class Outcome:
    """The drafts, and the target's own token after 0, 1, ... of them."""

    drafts: list[int]
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    scores: list[list[float]] | None = None  # by draft, under teacher forcing


@dataclass(slots=True)
class StepResult:
    outcomes: list[Outcome]  # one per `Work`
    draft_s: float = 0.0  # these two include their collectives
    verify_s: float = 0.0
    draft_collectives_s: float = 0.0
    verify_collectives_s: float = 0.0
    encode_s: float = 0.0  # with its collectives; no part of the others


@dataclass(slots=True)
class UseVariant:
    """Run the steps that follow under this one of `Plan.variants`. It gets no answer."""

    index: int


@dataclass(slots=True)
class Loading:
    """A rank's progress, which also shows that it is alive."""

    share: float


@dataclass(slots=True)
class Failure:
    """A rank raised. It serves nothing further."""

    message: str


@dataclass(slots=True)
class Notice:
    """A warning, on its way to the user's log."""

    message: str

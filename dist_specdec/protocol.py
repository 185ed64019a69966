"""The messages between the driver and the ranks: token ids and lengths, never tensors.

The driver sends the same `Step` to every rank, and gets one `StepResult` back. In a step,

1. the drafter catches up on committed tokens, and proposes drafts for each sequence;
2. the target reads the committed tokens that it has not yet seen, and the drafts, in one pass. It
   samples a token of its own after the last committed token and after each draft.

The driver then accepts drafts for as long as they equal the target's own tokens, and commits them
with the target's next token. Ranks make the same comparison, but only to count tokens for the
penalties: where a sequence goes on from is the driver's word.

A *row* is one position's keys and values in a model's KV cache. Verifying writes a row for every
draft, so those of rejected drafts must be trimmed. No message does that. With 10 tokens committed
and drafts a, b and c, of which only a is accepted, x being the target's token in place of b:

                                                    row   9    10   11   12
    Work(start=9, end=10, chain=3)               writes   t9   a    b    c
    Outcome(drafts=[a, b, c], tokens=[a, x, ...])
    Work(start=11, end=12, new_tokens=[a, x])    writes             x

The second `start` is the whole trim. Row 11 is overwritten. Row 12 is stale, but attention reads no
row past its own, so it too is overwritten before anything reads it. Every rank holds its share
of the same rows and gets the same `start`, so all of them trim alike. `draft_start` does the same
for the drafter's cache. The driver works both out in `RunningSequence.commit`.

A tree's drafts also take the rows from `end` on, in some order. Before they answer, the ranks move
the accepted path's rows to the front, and report that path first. So a tree is trimmed as a chain.

Three things on a rank are not rows to overwrite, and follow the same two numbers in their own way:
Mamba's state (`layers/mamba.py`), the target's states that wait for a drafter
(`cache/taps.py`), and the rows that per-depth MTP writes again (`drafters/mtp/shift.py`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_specdec.confidence import Calibration, Prices
from dist_specdec.results import Logprob

NO_DRAFT = -1  # fills the end of a chain that a drafter cut short
ROOT = -1  # among the parents of drafts, the newest committed token


def chain_parents(drafts: int) -> range:
    """The parents of so many drafts in a chain, where each follows the one before."""
    return range(ROOT, ROOT + drafts)


def depths_of(parents: Iterable[int]) -> list[int]:
    """Each draft's depth, from its parent: an earlier draft's index, or `ROOT` for a depth of 0."""
    depths: list[int] = []
    for parent in parents:
        depths.append(0 if parent == ROOT else depths[parent] + 1)
    return depths


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a sequence turns logits into a token. `driver/sampling.py` makes it from a request."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token id and its bias
    banned: tuple[int, ...] = ()  # may not be sampled at positions below `banned_until`
    banned_until: int = 0
    logprobs: int | None = None  # if set, report the token's, and those of so many top tokens
    prompt_logprobs: int = 0  # the top tokens to report for each of the rows in `Work.scored`
    # The dictated output, which only ranks with `Plan.teacher_forcing` read: see rank/forcing.py.
    forced_tokens: tuple[int, ...] = ()

    @property
    def penalises(self) -> bool:
        """Whether logits depend on which tokens the sequence already has."""
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def truncates(self) -> bool:
        """Whether any tokens are dropped before one is drawn."""
        return self.temperature > 0 and bool(self.top_k or self.top_p < 1 or self.min_p)


@dataclass(slots=True)
class Admission:
    """The news that a sequence takes over a slot, whose last holder the ranks then forget.

    A slot is the number, below `max_batch`, by which all later messages name the sequence.
    """

    slot: int
    prompt_len: int
    sampling: Sampling
    source: Sequence[int] = ()  # for an encoder; the prompt is then only the decoder's start
    attention_group: int = 0  # the ranks that hold its KV, and whose pages `NewPages` then names


@dataclass(slots=True)
class NewPages:
    """Pages for one slot's block table in one cache group, from entry `first` on.

    They replace whatever those entries held. The ranks are not told when a page is freed.
    """

    group: int  # an index into `Plan.cache_groups`
    slot: int
    first: int
    pages: list[int]


@dataclass(frozen=True, slots=True)
class Search:
    """The order to grow a tree of candidates for one sequence, and to verify the likeliest.

    Any `Work.given` join them as one more branch. See `kernels/search.py`.
    """

    width: int  # candidates at each depth; with 1 they are a chain
    least: int  # drafts to verify, whatever their chances
    most: int  # if the batch's `Step.shared_drafts` allow
    given_chances: Sequence[float] = ()


@dataclass(slots=True)
class Work:
    """One sequence's part of a step: a chunk of its prefill, or a round of decoding.

    `start` is the accepted length. Rows from there on are overwritten, which is the whole trim.
    """

    slot: int
    new_tokens: list[int]  # committed since the ranks last heard of this sequence
    start: int  # the target reads committed tokens [start, end), then the drafts
    end: int
    samples: bool  # false for a prefill chunk that is not the last, and if nothing is generated
    drafting: bool = False  # the drafter follows this sequence, perhaps at a lag
    draft_start: int = 0  # its valid length; it first catches up on rows [draft_start, draft_end)
    draft_end: int = 0
    chain: int = 0  # drafts that it is to propose, each after the last: the depth of a search
    scratch: int = 0  # rows past `draft_end` that it may write while it does
    given: Sequence[int] = ()  # the driver's own drafts, in place of a chain
    parents: Sequence[int] = ()  # of those, as `Outcome.parents`
    masks: Sequence[bytes] = ()  # for the root and each of those, a bit for each allowed token
    search: Search | None = None
    scored: range = range(0)  # rows for whose next token, the prompt's, it reports a `Logprob`

    @property
    def given_parents(self) -> Sequence[int]:
        """`parents`, for a chain too."""
        return self.parents or chain_parents(len(self.given))

    @property
    def width(self) -> int:
        """The number of tokens that the drafter proposes at each depth."""
        return self.search.width if self.search else 1

    @property
    def grown(self) -> int:
        """The number of tokens that the drafter proposes in all."""
        return self.chain * self.width

    @property
    def drafts(self) -> int:
        """The most drafts that the target verifies, whoever made them."""
        return self.search.most if self.search else self.chain + len(self.given)

    @property
    def least(self) -> int:
        """The fewest drafts that the target verifies."""
        return self.search.least if self.search else self.drafts

    @property
    def rows(self) -> int:
        """The most rows that this sequence has in the target's pass."""
        return self.end - self.start + self.drafts


@dataclass(slots=True)
class Step:
    """What every rank is to do next, for the whole batch. Its lists apply in this order."""

    retired: list[int] = field(default_factory=list)  # slots that were given up since the last
    admissions: list[Admission] = field(default_factory=list)
    pages: list[NewPages] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    verifies: bool = True  # false for the first half of a round, which only proposes
    # The rest is for a step in which some sequence has a `Search`.
    calibrations: Sequence[Calibration] = ()  # by depth
    shared_drafts: int = 0  # beyond each sequence's least, for the likeliest of the whole batch
    prices: Prices | None = None  # if set, fewer are drafted and verified where more would not pay

    @property
    def searches(self) -> bool:
        return any(work.search for work in self.work)

    @property
    def drafts(self) -> int:
        """The number of drafts that the target verifies, unless `prices` make it fewer."""
        least = sum(work.least for work in self.work)
        return min(least + self.shared_drafts, sum(work.drafts for work in self.work))

    @property
    def rows(self) -> int:
        """The number of rows in the target's pass, with those drafts."""
        return sum(work.end - work.start for work in self.work) + self.drafts

    @property
    def rows_each(self) -> int:
        """The rows that a padded round of decoding has for each sequence."""
        if self.searches:  # which deals out its rows on the device
            return -(-self.rows // len(self.work))
        return 1 + max(work.drafts for work in self.work)


class Choices(NamedTuple):
    """The drafter's best tokens after one node, and their scores: see `SamplingKernels.best`."""

    ids: list[int]
    scores: list[float]


@dataclass(slots=True)
class Drafting:
    """What the drafter did in one sequence's search."""

    depth: int  # that it reached
    fed: list[int]  # the drafts that its first scratch rows read; none if the tree branched
    choices: dict[tuple[int, ...], Choices]  # by the drafts before them; all of the accepted path's


@dataclass(slots=True)
class Outcome:
    """One sequence's result: the drafts, and the target's own token after the root and after each.

    So a chain's `drafts[i]` is right if it equals `tokens[i]`. A tree's accepted path comes first,
    and so reads as a chain. There are no tokens if the `Work` did not sample, or the step did not
    verify.
    """

    drafts: list[int]
    tokens: list[int]
    logprobs: list[Logprob] | None = None  # by token, as far as the accepted path goes
    scores: list[list[float]] | None = None  # by draft, under teacher forcing
    parents: Sequence[int] = ()  # by draft: an earlier one's index, or `ROOT`; none if a chain
    drafting: Drafting | None = None  # if the `Work` had a search
    prompt_logprobs: Sequence[Logprob] = ()  # by row of `Work.scored`

    @property
    def every_parent(self) -> Sequence[int]:
        """`parents`, for a chain too."""
        return self.parents or chain_parents(len(self.drafts))


@dataclass(slots=True)
class StepResult:
    """The ranks' answer to a `Step`, with the seconds that its parts took."""

    outcomes: list[Outcome]  # one for each of `Step.work`, in its order
    draft_s: float = 0.0  # these two include their collectives
    verify_s: float = 0.0
    draft_collectives_s: float = 0.0
    verify_collectives_s: float = 0.0
    encode_s: float = 0.0  # with its collectives; no part of the others
    halving_s: float = 0.0  # of `draft_s`, what it cost the host to run the round in halves
    recording_s: float = 0.0  # of `verify_s`, what went to recording a round of a new size
    # With `expert_parallel`, what the ranks did after the round: see `rank/balancer.py`.
    balancing_s: float = 0.0  # no part of the others
    expert_imbalance: float = 0.0  # as in `Status`
    expert_copies: int = 0  # that came into use with this step

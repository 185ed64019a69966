"""`chain: auto`: the chain length that yields the most tokens a second, from what was measured."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft
from dist_specdec.driver.sequence import SequenceResult
from dist_specdec.driver.speculation.acceptance import AcceptanceRates
from dist_specdec.driver.speculation.cost import PassCost

# The search ends at a chain whose speed is below this share of the best, since longer ones only
# get slower. It always goes this far, so that one dear size cannot hide the good ones after it.
_GIVE_UP_SHARE = 0.85
_ALWAYS_WEIGH_UP_TO = 3
# A drafter's later passes cost less than its first, which the cost model does not know. So one
# more draft is taken if its estimated speed is above this share of the best.
_NEAR_TIE = 0.98
_EXPLORE_EVERY = 12  # rounds between tries of a neighbouring length, which keep its cost known

_PROBE_SHARE = 0.005  # of the time, spent on checking whether drafting pays again
_SAVED_TOKENS = 1  # the most that probing may save up, in the time that a token takes

_SPEED_MEMORY = 100  # rounds that the measured tokens a second remember
# The price in tokens of verifying one given draft, until a round has been timed. It is high for a
# pass bound by memory, so that only likely drafts are proposed blind.
_UNMEASURED_PRICE = 0.2
# A pass's rows are rounded down to so many bits after the leading one, so that large passes, whose
# sizes seldom repeat, share their timings.
_BUCKET_BITS = 4


class ChainPolicy:
    """Picks the chain for requests with `chain: auto`. `ChainProposer` asks it once a step.

    A chain's speed is the tokens that it should yield, from `AcceptanceRates`, over the seconds
    that drafting and verifying should take, from `PassCost`. While the best chain is 0 the drafter
    rests and nothing is learned of it. So one sequence *probes* with a single draft now and then,
    paid for from a credit that grows with the time.
    """

    def __init__(self, draft: Draft | None) -> None:
        self._draft = draft
        self._longest = draft.longest_chain if draft else 0
        self._suggested = min(draft.suggested_chain, self._longest) if draft else 0

        self._verify_cost = PassCost()  # the target's pass and the driver's share, by rows
        self._draft_cost = PassCost()  # one of the drafter's passes, by sequences
        self._acceptance = AcceptanceRates()
        self._recent_tokens = 0.0  # these two fade, and their ratio is the speed of decoding
        self._recent_seconds = 0.0

        self._consulted = False  # for this step; if not, there is no need to learn from it
        self._drafting_rounds = 0
        self._sequences = 1  # these two are what `choose` was last given
        self._other_rows = 0

        self._probing = False  # in this step
        self._probe_again = False  # whatever the credit
        self._probe_credit = 0.0  # seconds that probing may spend

    def choose(self, sequences: int, other_rows: int) -> list[int]:
        """A chain for each of `sequences`, whose pass also has `other_rows` for other requests."""
        self._consulted = True
        self._probing = False
        self._sequences = sequences
        self._other_rows = other_rows
        if not self._draft_cost.measured:  # nothing is known yet; one sequence finds out cheaply
            return [self._suggested] + [0] * (sequences - 1)
        speeds = self._speeds(sequences, other_rows)
        best = speeds.index(max(speeds))
        if best == 0:
            self._probing = self._probe_credit >= 0 or self._probe_again
            return [1 if self._probing else 0] + [0] * (sequences - 1)
        if best + 1 < len(speeds) and speeds[best + 1] > _NEAR_TIE * speeds[best]:
            best += 1
        return [self._explore_around(best)] * sequences

    def terms_for_given_drafts(
        self, batch_size: int, chain: int
    ) -> tuple[Callable[[int], float], float]:
        """The price of drafts that cost nothing to make, and the gain that they have to beat.

        The price is that of verifying so many of them. The gain is the net gain of the drafter's
        `chain`, which they would displace. Both are in tokens: time is priced in those it yields.
        """
        self._consulted = True
        if not self._recent_seconds:
            return lambda count: _UNMEASURED_PRICE * count, 0.0
        speed = self._recent_tokens / self._recent_seconds
        sequences = self._sequences
        rows = max(batch_size, self._other_rows + sequences * (1 + chain)) - chain
        without_drafts = self._verify_cost.seconds(rows)

        def price(count: int) -> float:
            return speed * max(0.0, self._verify_cost.seconds(rows + count) - without_drafts)

        if not (chain and self._draft_cost.measured):
            return price, 0.0
        expected = sum(accumulate(self._acceptance.by_depth()[:chain], mul))
        drafting = speed * self._passes(chain) * self._draft_cost.seconds(sequences) / sequences
        return price, max(0.0, expected - price(chain) - drafting)

    def observe(self, parts: Sequence[SequenceResult], draft_s: float, wall: float) -> None:
        """Learn from a step that took `wall` seconds, `draft_s` of them in the drafter."""
        if not self._consulted:
            return
        self._consulted = False
        works = [part.work for part in parts]
        accepted = sum(part.accepted for part in parts)
        for part in parts:
            if part.work.chain:
                self._acceptance.observe(part.work.chain, part.accepted)

        rows = sum(work.rows for work in works)
        bucket = _bucket(rows)
        self._verify_cost.observe(bucket, (wall - draft_s) * bucket / rows)
        if all(work.end - work.start == 1 for work in works):  # no prefill took any of the time
            self._recent_tokens += len(works) + accepted - self._recent_tokens / _SPEED_MEMORY
            self._recent_seconds += wall - self._recent_seconds / _SPEED_MEMORY

        # A drafter that had more than a round's tokens to catch up on says nothing of its cost.
        in_step = all(work.draft_end - work.draft_start <= 1 + MAX_CHAIN for work in works)
        chains = [work.chain for work in works if work.chain]
        if chains and in_step:
            self._draft_cost.observe(len(chains), draft_s / self._passes(max(chains)))
        # So a probe that first had to catch up is followed by one more.
        self._probe_again = self._probing and not in_step and not self._probe_again
        self._settle_probe_credit(len(works), rows, accepted, draft_s, wall)

    def _speeds(self, sequences: int, other_rows: int) -> list[float]:
        """The expected tokens a second with chains of 0, 1, ..., as far as is worth looking."""
        speeds = []
        tokens = 1.0  # that a sequence should get from a round with this chain
        all_accepted = 1.0  # the chance that every draft of this chain is accepted
        draft_pass = self._draft_cost.seconds(sequences)
        for chain, next_rate in enumerate([*self._acceptance.by_depth()[: self._longest], 0]):
            seconds = self._verify_cost.seconds(other_rows + sequences * (1 + chain))
            seconds += self._passes(chain) * draft_pass
            speeds.append((other_rows + sequences * tokens) / seconds)
            if speeds[-1] < _GIVE_UP_SHARE * max(speeds) and chain >= _ALWAYS_WEIGH_UP_TO:
                break
            all_accepted *= next_rate
            tokens += all_accepted
        return speeds

    def _explore_around(self, best: int) -> int:
        """`best`, but every `_EXPLORE_EVERY` rounds one draft more or one fewer, by turns."""
        self._drafting_rounds += 1
        turn, phase = divmod(self._drafting_rounds, _EXPLORE_EVERY)
        if phase:
            return best
        return min(self._longest, best + (1 if turn % 2 else -1))

    def _settle_probe_credit(
        self, sequences: int, rows: int, accepted: int, draft_s: float, wall: float
    ) -> None:
        """Credit probing with its share of a step, and charge it for the step's probe, if any.

        What a probe gains pays for more, so a wrong estimate cannot stop them.
        """
        self._probe_credit += _PROBE_SHARE * wall
        if self._probing:
            last_row = self._verify_cost.seconds(rows) - self._verify_cost.seconds(rows - 1)
            cost = draft_s + max(0, last_row)
            gain = accepted * (wall - cost) / sequences
            self._probe_credit += gain - cost
        self._probe_credit = min(self._probe_credit, _SAVED_TOKENS * wall / sequences)

    def _passes(self, chain: int) -> int:
        assert self._draft
        return self._draft.passes(chain)


def _bucket(rows: int) -> int:
    """`rows` rounded down: exact for small passes, and within 6% for large ones."""
    step = 1 << max(0, int(math.log2(rows)) - _BUCKET_BITS)
    return rows // step * step

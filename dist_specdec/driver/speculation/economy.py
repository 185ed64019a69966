"""What rounds cost and yield, as measured: the figures from which `chain: auto` decides."""

import math
from collections.abc import Sequence

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft
from dist_specdec.driver.sequence import SequenceResult
from dist_specdec.driver.speculation.cost import CatchUpCost, PassCost
from dist_specdec.protocol import StepResult

_SPEED_MEMORY = 100  # rounds that the measured tokens a second remember
# A pass's rows are rounded down to so many bits after the leading one, so that large passes, whose
# sizes seldom repeat, share their timings.
_BUCKET_BITS = 4
ROUND_TOKENS = 1 + MAX_CHAIN  # the most that a round commits


class Economy:
    """The seconds of the target's and the drafter's passes, and the tokens that a second yields.

    Their product is a *price*: the tokens that a pass's time would yield if spent otherwise.
    """

    def __init__(self, draft: Draft | None) -> None:
        self._draft = draft
        self.verifying = PassCost()  # the target's pass and the driver's share, by rows
        self.drafting = PassCost()  # one of the drafter's passes, by rows
        self.halving = PassCost()  # what a round that stops by itself costs more, by sequences
        self.catching_up = CatchUpCost()
        self._recent_tokens = 0.0  # these two fade
        self._recent_seconds = 0.0

    @property
    def measured(self) -> bool:
        """Whether enough passes of both models have been timed to weigh one against the other."""
        return self.verifying.measured and self.drafting.measured

    @property
    def speed(self) -> float:
        """The recent tokens a second of decoding, or 0 before any."""
        return self._recent_tokens / self._recent_seconds if self._recent_seconds else 0.0

    def price_of_rows(self, rows: int, added: int) -> float:
        """The price of verifying so many drafts more, in a pass that has `rows` without them."""
        seconds = self.verifying.seconds(rows + added) - self.verifying.seconds(rows)
        return self.speed * max(0.0, seconds)

    def seconds_a_pass(self, sequences: int, width: int) -> float:
        """The time of one of the drafter's passes, for so many trees of this width."""
        assert self._draft
        return self.drafting.seconds(sequences * self._draft.rows_a_pass(width))

    def observe(self, parts: Sequence[SequenceResult], result: StepResult, wall: float) -> None:
        """Learn from a step that took `wall` seconds."""
        rows = sum(part.rows for part in parts)
        bucket = _bucket(rows)
        self.verifying.observe(bucket, (wall - result.draft_s) * bucket / rows)
        if all(part.work.end - part.work.start == 1 for part in parts):  # no prefill took any time
            tokens = sum(1 + part.accepted for part in parts)
            self._recent_tokens += tokens - self._recent_tokens / _SPEED_MEMORY
            self._recent_seconds += wall - self._recent_seconds / _SPEED_MEMORY
        drafted = [part for part in parts if part.work.chain]
        if lagged(parts):
            caught_up = sum(part.work.draft_end - part.work.draft_start for part in parts)
            self.catching_up.observe(caught_up, result.draft_s)
        elif self._draft and drafted:
            passes = max(1, self._draft.passes(max(part.depth for part in drafted)))
            rows = sum(self._draft.rows_a_pass(part.work.width) for part in drafted)
            self.drafting.observe(rows, (result.draft_s - result.halving_s) / passes)
            if result.halving_s:
                self.halving.observe(len(parts), result.halving_s)


def lagged(parts: Sequence[SequenceResult]) -> bool:
    """Whether the drafter had more than a round's tokens to catch up on, which hides its cost."""
    return any(part.work.draft_end - part.work.draft_start > ROUND_TOKENS for part in parts)


def _bucket(rows: int) -> int:
    """`rows` rounded down: exact for small passes, and within 6% for large ones."""
    step = 1 << max(0, int(math.log2(rows)) - _BUCKET_BITS)
    return rows // step * step

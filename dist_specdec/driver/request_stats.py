"""Measuring one request: its acceptance by depth, its latency, and where its time went."""

import time
from typing import Any

from dist_specdec.protocol import ROOT, Outcome, StepResult, depths_of
from dist_specdec.results import Stats


class StatsRecorder:
    """Fills in a request's `Stats`, and its trace if one is wanted. Each `Generation` has one."""

    def __init__(self, traces: bool) -> None:
        self.stats = Stats()
        self.trace: list[dict[str, Any]] | None = [] if traces else None  # an entry a round
        self._round_tokens = 0  # that rounds emitted, as opposed to prefills
        self._first_count = 0  # tokens from the first pass, which may have verified drafts
        self._arrived_at = self._first_token_at = self._last_token_at = time.perf_counter()

    def count_time(self, result: StepResult, wall: float, is_round: bool) -> None:
        """Add the seconds of a step that the request took part in, `wall` in all."""
        stats = self.stats
        stats.encode_s += result.encode_s
        if is_round:
            stats.draft_s += result.draft_s - result.draft_collectives_s
            stats.verify_s += result.verify_s - result.verify_collectives_s
            stats.collectives_s += result.draft_collectives_s + result.verify_collectives_s
            stats.driver_s += wall - result.encode_s - result.draft_s - result.verify_s

    def note_arrival(self, count: int) -> None:
        """Note the time at which the target gave `count` tokens."""
        self._last_token_at = time.perf_counter()
        if not self._first_count:
            self._first_token_at = self._last_token_at
            self._first_count = count

    def count_round(self, outcome: Outcome, accepted: int, position: int, emitted: int) -> None:
        """Add a round whose first draft stood at `position`, and which emitted so many tokens."""
        stats = self.stats
        stats.rounds += 1
        self._round_tokens += emitted
        parents = list(outcome.every_parent)
        depths = 1 + max(depths_of(parents), default=-1)
        for counts in (stats.reached, stats.accepted):
            counts += [0] * (depths - len(counts))
        goes_on = ROOT + accepted in parents  # the last accepted node has a child
        for depth in range(accepted + goes_on):
            stats.reached[depth] += 1
            stats.accepted[depth] += depth < accepted
        if self.trace is not None:
            self.trace.append(
                {"proposed": outcome.drafts, "accepted": accepted, "parents": parents}
            )
            if outcome.scores:
                self.trace[-1] |= {"position": position, "scores": outcome.scores}

    def finish(self, output_len: int) -> None:
        """Work out the averages, once the request has ended with so many tokens."""
        stats = self.stats
        stats.tau = self._round_tokens / stats.rounds if stats.rounds else 0.0
        stats.alpha = [
            accepted / reached if reached else 0.0
            for accepted, reached in zip(stats.accepted, stats.reached, strict=True)
        ]
        stats.ttft_s = self._first_token_at - self._arrived_at
        if self._last_token_at > self._first_token_at:
            seconds = self._last_token_at - self._first_token_at
            stats.decode_tokens_per_s = (output_len - self._first_count) / seconds

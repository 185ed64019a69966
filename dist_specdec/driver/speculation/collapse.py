"""Noticing a drafter that is hardly ever right, at all or beyond some context length."""

import logging
import math
from collections import defaultdict, deque

log = logging.getLogger(__name__)

_RECENT = 256  # first drafts that a span of context lengths remembers
_SETTLED = 64  # with fewer, a span is no yardstick for longer ones
# Acceptance has collapsed if it is surely below the floor, or below the best rate at shorter
# contexts divided by the drop. Both are wide, since a merely modest drafter deserves no warning.
_FLOOR = 0.1
_DROP = 3


def rate_at_most(hits: int, tries: int) -> float:
    """An upper bound on the true rate, which allows for two standard deviations of bad luck."""
    return (hits + 2 * math.sqrt(hits + 1) + 1) / tries


class CollapseWatch:
    """Logs one warning if first drafts are hardly ever accepted. `ChainProposer` feeds it.

    Context lengths are pooled into spans, by powers of two.
    """

    def __init__(self) -> None:
        self._hits: defaultdict[int, deque[bool]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._warned = False

    def observe(self, context: int, hit: bool) -> None:
        """Note whether a chain's first draft was accepted, after `context` tokens."""
        span = context.bit_length()
        recent = self._hits[span]
        recent.append(hit)
        if hit or self._warned:
            return
        shorter_rates = [
            sum(record) / len(record)
            for other_span, record in self._hits.items()
            if other_span < span and len(record) >= _SETTLED
        ]
        best_shorter = max(shorter_rates, default=0.0)
        hits = sum(recent)
        if rate_at_most(hits, len(recent)) < max(_FLOOR, best_shorter / _DROP):
            self._warned = True
            log.warning(
                "Acceptance has collapsed: %d of the last %d first drafts were accepted at "
                "contexts of %d to %d tokens%s. The output is unaffected. `dist-specdec check` "
                "tells whether the drafter is miswired or was trained on shorter text.",
                hits,
                len(recent),
                2 ** (span - 1),
                2**span - 1,
                f", against {best_shorter:.0%} at shorter ones" if shorter_rates else "",
            )

"""Noticing a drafter that is hardly ever right, at all or beyond some context length."""

import logging
import math
from collections import defaultdict, deque

log = logging.getLogger(__name__)

_RECENT = 256  # first drafts that a span of context lengths remembers
_SETTLED = 64  # with fewer, a span is no yardstick for longer ones
_FLOOR = 0.1


def rate_at_most(hits: int, tries: int) -> float:
    """A bound on the true rate that allows for bad luck."""
    return (hits + 2 * math.sqrt(hits + 1) + 1) / tries


class CollapseWatch:
    """Warns once. Context lengths are pooled by powers of two."""

    def __init__(self) -> None:
        self._hits: defaultdict[int, deque[bool]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._warned = False

    def observe(self, context: int, hit: bool) -> None:
        span = context.bit_length()
        recent = self._hits[span]
        recent.append(hit)
        if hit or self._warned:
            return
        earlier = [own for key, own in self._hits.items() if key < span and len(own) >= _SETTLED]
        shorter = max((sum(own) / len(own) for own in earlier), default=0.0)
        hits = sum(recent)
        if rate_at_most(hits, len(recent)) < max(_FLOOR, shorter / 3):
            self._warned = True
            log.warning(
                "Acceptance has collapsed: %d of the last %d first drafts were accepted at "
                "contexts of %d to %d tokens%s. The output is unaffected. `dist-specdec check` "
                "tells whether the drafter is miswired or was trained on shorter text.",
                hits,
                len(recent),
                2 ** (span - 1),
                2**span - 1,
                f", against {shorter:.0%} at shorter ones" if earlier else "",
            )

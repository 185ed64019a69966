"""How much of the driver's thread one request's grammar may use, since every step waits for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# A usual mask takes well under a millisecond, and one near llguidance's limits tens of them.
_PER_TOKEN_S = 0.002  # about what one more row costs the other requests of a batch
_MOST_SAVED_S = 0.03  # for the first masks of a string or a number, which fill llguidance's caches
_MOST_OWED_S = 0.25  # so that a slow part of a grammar does not cost all the rest its drafts


class MaskBudget:
    """A token bucket of processor time, which committed tokens fill and masks drain.

    Each `Grammar` has one. It decides where masks are worked out and whether drafts get any, and
    so changes only the speed.
    """

    def __init__(self) -> None:
        self._seconds = _MOST_SAVED_S

    @property
    def is_spent(self) -> bool:
        return self._seconds <= 0

    def earn_for_token(self) -> None:
        self._seconds = min(self._seconds + _PER_TOKEN_S, _MOST_SAVED_S)

    def spend(self, seconds: float) -> None:
        self._seconds = max(self._seconds - seconds, -_MOST_OWED_S)

    @contextmanager
    def spending(self) -> Iterator[None]:
        """A block whose processor time is spent. Waiting for a core or the GIL is free."""
        began = time.thread_time()
        yield
        self.spend(time.thread_time() - began)

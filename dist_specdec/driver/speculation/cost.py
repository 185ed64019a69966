"""The cost model of `chain: auto`: how long a pass takes, learned from noisy timings."""

import math
from bisect import bisect_left, insort
from collections import deque

# Beyond the largest size measured, the time is taken to grow with this power of the size, or at
# this share of its slope so far if that is more. Both are hopeful, so that larger sizes get tried.
_HOPEFUL_GROWTH = 0.1
_HOPEFUL_SLOPE = 0.5
# A size counts as measured after so many passes, by the quickest of them. The first also pays for
# setting the size up, and noise only ever adds. It counts sooner if a time shows no sign of either.
_WARM_UP_PASSES = 3

# After those, a timing counts as its ratio to the estimate, within these bounds. The upper one is
# tight, since a slow pass is often a mere stall. The lower is loose, since no noise saves time.
_MAX_RATIO = 1.2
_MIN_RATIO = 0.2
# An estimate is multiplied by a power of that ratio: 1 would believe one timing outright.
_LEVEL_GAIN = 0.3  # the size is the last pass's, so it is the machine that has changed
_SHAPE_GAIN = 0.25  # the size has changed, so most of the error is put down to that size,
_LEVEL_GAIN_ON_NEW_SIZE = 0.1  # and only a little to the machine

_CATCH_UPS_REMEMBERED = 16
_CATCH_UP_REACH = 8  # times the most rows seen; on a GPU, few rows take nearly as long as many


class PassCost:
    """The seconds of a pass by its size, as a level times a shape. The `Economy` has them.

    The shape has a value for each size measured. The level is common to all and follows quickly,
    since load and context length move all sizes together. So a size measured long ago stays
    comparable with one measured in the last step.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._settled: list[int] = []  # the sizes measured, in ascending order
        self._sizes: list[int] = []  # those, or until there are any, the quickest size so far
        self._shape: dict[int, float] = {}
        self._passes_seen: dict[int, int] = {}
        self._last_size = 0

    @property
    def measured(self) -> bool:
        """Whether any size has been measured. Before that, an estimate rests on a pass or two."""
        return bool(self._settled)

    @property
    def largest(self) -> int:
        """The largest size that has been timed."""
        return self._sizes[-1]

    def seconds(self, size: int) -> float:
        """The estimate for a pass of this size. Between measured sizes it is a straight line."""
        sizes = self._sizes
        shape = self._shape
        index = bisect_left(sizes, size)
        if index == len(sizes):
            low, high = sizes[0], sizes[-1]
            slope = (shape[high] - shape[low]) / max(1, high - low)
            along_slope = shape[high] + _HOPEFUL_SLOPE * slope * (size - high)
            return self._level * max(shape[high] * (size / high) ** _HOPEFUL_GROWTH, along_slope)
        if index == 0:
            return self._level * shape[sizes[0]] * size / sizes[0]
        low, high = sizes[index - 1], sizes[index]
        return self._level * (shape[low] + (shape[high] - shape[low]) * (size - low) / (high - low))

    def observe(self, size: int, seconds: float) -> None:
        """Learn from one timed pass."""
        seen = self._passes_seen[size] = self._passes_seen.get(size, 0) + 1
        if seen <= _WARM_UP_PASSES:
            self._shape[size] = min(self._shape.get(size, math.inf), seconds / self._level)
            if size not in self._settled and (seen == _WARM_UP_PASSES or self._is_plausible(size)):
                insort(self._settled, size)
            self._sizes = self._settled or [min(self._shape, key=self._shape.__getitem__)]
        else:
            ratio = min(_MAX_RATIO, max(_MIN_RATIO, seconds / self.seconds(size)))
            if size == self._last_size:
                self._level *= ratio**_LEVEL_GAIN
            else:
                self._shape[size] *= ratio**_SHAPE_GAIN
                self._level *= ratio**_LEVEL_GAIN_ON_NEW_SIZE
        self._last_size = size

    def _is_plausible(self, size: int) -> bool:
        """Whether a new size's time may be believed before all its warm-up passes are over.

        A first pass must be near the estimate. A second may take as long, row for row, as the
        measured size before it. A size that looks dear may never be tried again.
        """
        if not self._settled:
            return False
        if self._passes_seen[size] == 1:
            return self._level * self._shape[size] <= _MAX_RATIO * self.seconds(size)
        before = self._settled[max(0, bisect_left(self._settled, size) - 1)]
        return self._shape[size] <= self._shape[before] * max(1, size / before)


class CatchUpCost:
    """The seconds that a drafter takes to read many committed tokens, such as a prompt.

    The estimate is hopeful, since a catching up that is declined teaches nothing. Of the latest,
    it takes the best rate, and counts no more than a few times the most rows.
    """

    def __init__(self) -> None:
        self._latest: deque[tuple[int, float]] = deque(maxlen=_CATCH_UPS_REMEMBERED)

    def seconds(self, rows: int) -> float:
        if len(self._latest) < 2:  # the first may have paid for setting up
            return 0.0
        rate = min(took / read for read, took in self._latest)
        return rate * min(rows, _CATCH_UP_REACH * max(read for read, _ in self._latest))

    def observe(self, rows: int, seconds: float) -> None:
        self._latest.append((rows, seconds))

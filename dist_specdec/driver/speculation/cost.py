"""The cost model of `chain: auto`: how long a pass takes, learned from noisy timings."""

from bisect import bisect_left, insort

# Beyond the largest size measured, the time is taken to grow with this power of the size. That is
# hopeful, so that larger sizes get tried.
_HOPEFUL_GROWTH = 0.1
# The first pass at a size also pays for setting the size up, so its time is not kept. Of the others
# up to so many, the quickest counts: they may still be slow, and noise only ever adds.
_WARM_UP_PASSES = 3

# After those, a timing counts as its ratio to the estimate, within these bounds. The upper one is
# tight, since a slow pass is often a mere stall. The lower is loose, since no noise saves time.
_MAX_RATIO = 1.2
_MIN_RATIO = 0.2
# An estimate is multiplied by a power of that ratio: 1 would believe one timing outright.
_LEVEL_GAIN = 0.3  # the size is the last pass's, so it is the machine that has changed
_SHAPE_GAIN = 0.25  # the size has changed, so most of the error is put down to that size,
_LEVEL_GAIN_ON_NEW_SIZE = 0.1  # and only a little to the machine


class PassCost:
    """The seconds of a pass by its size, as a level times a shape. The `Economy` has two.

    The shape has a value for each size measured. The level is common to all and follows quickly,
    since load and context length move all sizes together. So a size measured long ago stays
    comparable with one measured in the last step.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._sizes: list[int] = []  # those measured, in ascending order
        self._shape: dict[int, float] = {}
        self._stand_in = 0  # the size of the very first pass, whose time serves until one is kept
        self._passes_seen: dict[int, int] = {}
        self._last_size = 0

    @property
    def measured(self) -> bool:
        """Whether any pass has been timed, without which there is no estimate."""
        return bool(self._sizes)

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
            return self._level * shape[sizes[-1]] * (size / sizes[-1]) ** _HOPEFUL_GROWTH
        if index == 0:
            return self._level * shape[sizes[0]] * size / sizes[0]
        low, high = sizes[index - 1], sizes[index]
        return self._level * (shape[low] + (shape[high] - shape[low]) * (size - low) / (high - low))

    def observe(self, size: int, seconds: float) -> None:
        """Learn from one timed pass."""
        seen = self._passes_seen[size] = self._passes_seen.get(size, 0) + 1
        if seen == 1:
            if not self._sizes:
                self._stand_in = size
                self._add(size, seconds)
        elif seen == 2:
            if self._stand_in:
                self._sizes.remove(self._stand_in)
                self._stand_in = 0
            self._add(size, seconds)
        elif seen <= _WARM_UP_PASSES:
            self._shape[size] = min(self._shape[size], seconds / self._level)
        else:
            ratio = min(_MAX_RATIO, max(_MIN_RATIO, seconds / self.seconds(size)))
            if size == self._last_size:
                self._level *= ratio**_LEVEL_GAIN
            else:
                self._shape[size] *= ratio**_SHAPE_GAIN
                self._level *= ratio**_LEVEL_GAIN_ON_NEW_SIZE
        self._last_size = size

    def _add(self, size: int, seconds: float) -> None:
        insort(self._sizes, size)
        self._shape[size] = seconds / self._level

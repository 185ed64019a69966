"""Searching streamed text for stop strings, at a cost that does not grow with a near match."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import AnyStr


class StopStrings:
    """A request's stop strings, indexed for its `TextStream`."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops))
        self._by_last_character = _by_last(self._sorted)
        self._by_last_byte = _by_last([as_bytes(stop) for stop in self._sorted])
        self._has_replacement = any("\ufffd" in stop for stop in self._sorted)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def first_match(self, text: str, searched: int) -> int | None:
        """Where the first stop string starts, of those that end after `searched` characters."""
        starts: list[int] = []
        for end in range(searched + 1, len(text) + 1):
            stops = self._by_last_character.get(text[end - 1])
            if stops and text.endswith(stops, 0, end):
                starts += [end - len(stop) for stop in stops if text.endswith(stop, 0, end)]
        return min(starts, default=None)

    def partial_match(self, text: str) -> int:
        """Where the longest ending of `text` starts that a longer stop string begins with.

        The caller drops what comes before, so each place in the output is ruled out only once.
        """
        for start in range(len(text)):
            ending = text[start:]
            # The strings that go on from `ending` sort together, from here.
            at = bisect_left(self._sorted, ending + "\0")
            if at < len(self._sorted) and self._sorted[at].startswith(ending):
                return start
        return len(text)

    def may_end(self, data: bytearray) -> bool:
        """Whether the last byte of `data` can complete a stop string. Any can make a U+FFFD."""
        stops = self._by_last_byte.get(bytes(data[-1:]), ())
        return self._has_replacement or data.endswith(stops)


def as_bytes(text: str) -> bytes:
    """UTF-8, with the surrogates that stand for special tokens."""
    return text.encode(errors="surrogatepass")


def _by_last(stops: list[AnyStr]) -> dict[AnyStr, tuple[AnyStr, ...]]:
    endings = {stop[-1:] for stop in stops}
    return {last: tuple(stop for stop in stops if stop.endswith(last)) for last in endings}

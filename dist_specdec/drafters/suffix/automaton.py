"""Drafts with no weights: what followed the text's ending the first time that it appeared."""

from collections.abc import Callable, Sequence

_LONGEST_MATCH = 24  # longer ones are counted with it
_MEMORY = 200  # drafts that a match length's acceptance remembers


class SuffixAutomaton:
    """Over committed tokens only, so it never rolls back. A token costs amortised constant time.

    A state stands for the substrings that end at the same places. Its link leads to the state of
    their longest suffix that also ends elsewhere.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` may grow."""
        self._tokens = tokens
        self._edges: list[dict[int, int]] = [{}]
        self._link, self._length, self._first_end = [-1], [0], [0]
        self._whole = 0

    def read_to(self, end: int) -> None:
        for token in self._tokens[self._length[self._whole] : end]:
            self._append(token)

    def match(self, count: int) -> tuple[int, list[int]]:
        """The length of the longest ending that came earlier, and what followed it first."""
        state = max(0, self._link[self._whole])
        start, read = self._first_end[state], self._length[self._whole]
        following = self._tokens[start : min(start + count, read)] if state else []
        return self._length[state], list(following)

    def _append(self, token: int) -> None:
        edges, link, length = self._edges, self._link, self._length
        state, end = self._whole, length[self._whole] + 1
        whole = self._whole = self._add({}, 0, end, end)
        while state >= 0 and token not in edges[state]:
            edges[state][token], state = whole, link[state]
        if state < 0:
            return
        found = link[whole] = edges[state][token]
        if length[found] > length[state] + 1:  # only its shorter substrings end here: split it
            part = self._add(
                dict(edges[found]), link[found], length[state] + 1, self._first_end[found]
            )
            link[found] = link[whole] = part
            while state >= 0 and edges[state].get(token) == found:
                edges[state][token], state = part, link[state]

    def _add(self, edges: dict[int, int], link: int, length: int, first_end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._first_end.append(first_end)
        return len(self._edges) - 1


class MatchOdds:
    """The chance that a match goes on for one more token, by its length so far."""

    def __init__(self) -> None:
        lengths = range(_LONGEST_MATCH + 1)
        self._reached = [4.0 for _ in lengths]  # a first guess, worth a few drafts
        self._accepted = [4.0 * length / (length + 3) for length in lengths]

    def best_count(self, match: int, most: int, price: Callable[[int], float], rival: float) -> int:
        """How many drafts gain the most tokens, net of `price`; 0 unless they beat `rival`."""
        best, expected, reach = 0, 0.0, 1.0
        for count in range(1, most + 1):
            length = min(match + count - 1, _LONGEST_MATCH)
            reach *= self._accepted[length] / self._reached[length]
            expected += reach
            if (gain := expected - price(count)) > rival:
                best, rival = count, gain
        return best

    def observe(self, match: int, following: Sequence[int], emitted: Sequence[int]) -> None:
        """Every round teaches this, whether or not the match was proposed."""
        for depth, (guess, token) in enumerate(zip(following, emitted, strict=False)):
            length = min(match + depth, _LONGEST_MATCH)
            self._reached[length] += 1 - self._reached[length] / _MEMORY
            self._accepted[length] += (guess == token) - self._accepted[length] / _MEMORY
            if guess != token:
                return

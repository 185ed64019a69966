"""Drafts with no weights: what followed the text's ending the first time that it appeared."""

from collections.abc import Sequence
from itertools import cycle, islice

_ROOT = 0  # the state of the empty string
_NO_STATE = -1  # the root's link


class SuffixAutomaton:
    """An index of every substring of a growing text, which finds its longest repeated ending.

    The driver's `SuffixProposer` keeps one for each sequence. It reads committed tokens only, so it
    never rolls back. A token costs amortised constant time.

    A state stands for the substrings that end at the same places. Its link leads to the state of
    their longest suffix that also ends elsewhere.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` may grow. None of them is read before `read_to`."""
        self._tokens = tokens
        # By state:
        self._edges: list[dict[int, int]] = [{}]  # the state that each next token leads to
        self._link = [_NO_STATE]
        self._length = [0]  # of its longest substring
        self._first_end = [0]  # the position just past its substrings' first appearance
        self._whole = _ROOT  # the state of all that has been read

    def read_to(self, end: int) -> None:
        """Index the tokens before position `end` that are not indexed yet."""
        for token in self._tokens[self._length[self._whole] : end]:
            self._append(token)

    def match(self, count: int) -> tuple[int, list[int]]:
        """The length of the longest ending that came earlier, and what followed it first.

        That is `count` tokens. If they reach the end of what has been read, the text is in a loop,
        and they go round it again.
        """
        state = self._link[self._whole]
        if state in (_ROOT, _NO_STATE):
            return 0, []
        start = self._first_end[state]
        end = min(start + count, self._length[self._whole])
        return self._length[state], list(islice(cycle(self._tokens[start:end]), count))

    def _append(self, token: int) -> None:
        edges = self._edges
        link = self._link
        length = self._length
        state = self._whole
        end = length[state] + 1
        whole = self._whole = self._add_state({}, link=_ROOT, length=end, first_end=end)

        # Endings that `token` has never followed lead to the new state.
        while state != _NO_STATE and token not in edges[state]:
            edges[state][token] = whole
            state = link[state]
        if state == _NO_STATE:
            return

        # The longest ending that it has followed, with `token`, is the longest repeated one.
        found = link[whole] = edges[state][token]
        if length[found] > length[state] + 1:  # only its shorter substrings end here: split it
            shorter = self._add_state(
                dict(edges[found]),
                link=link[found],
                length=length[state] + 1,
                first_end=self._first_end[found],
            )
            link[found] = link[whole] = shorter
            while state != _NO_STATE and edges[state].get(token) == found:
                edges[state][token] = shorter
                state = link[state]

    def _add_state(self, edges: dict[int, int], link: int, length: int, first_end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._first_end.append(first_end)
        return len(self._edges) - 1

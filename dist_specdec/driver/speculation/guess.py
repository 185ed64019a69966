"""Drafts from a guess at the whole output, such as the translation of a shorter source."""

from collections.abc import Sequence

from dist_specdec.config.options import MAX_CHAIN

_DRAFTS_PER_MATCHED = 4  # a short match may be chance, so it gets few rows


def follow(guess: Sequence[int], output: Sequence[int]) -> list[int]:
    """What the guess has next. Once the output has left it, that is wherever the two meet again."""
    done = len(output)
    if tuple(guess[:done]) == tuple(output):
        return list(guess[done : done + MAX_CHAIN])

    def matched(end: int) -> int:
        most = min(end, done, MAX_CHAIN)
        return next((n for n in range(most) if guess[end - 1 - n] != output[-1 - n]), most)

    end = max(range(len(guess) + 1), key=lambda end: (matched(end), -abs(end - done)))
    return list(guess[end : end + min(MAX_CHAIN, _DRAFTS_PER_MATCHED * matched(end))])

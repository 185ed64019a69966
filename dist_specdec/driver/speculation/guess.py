"""Drafts from a guess at the whole output, such as the translation of a shorter source."""

from collections.abc import Sequence

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.driver.sequence import Proposal, RunningSequence
from dist_specdec.driver.speculation.proposer import Proposer

_DRAFTS_PER_MATCHED = 4  # a short match may be chance, so it gets few rows


class GuessProposer(Proposer):
    """Proposes from `Request.guess`, for the `Speculator`. Even a prefill can verify these."""

    def propose(self, sequence: RunningSequence, batch_size: int) -> Proposal | None:
        generation = sequence.generation
        if not (generation.request.guess and generation.chain):
            return None
        drafts = follow(generation.request.guess, generation.output)[: generation.room_for_drafts]
        return Proposal(given=drafts) if drafts else None


def follow(guess: Sequence[int], output: Sequence[int]) -> list[int]:
    """The tokens that `guess` has next, after `output`.

    Once the output has left the guess, they come from wherever the two meet again: the place in
    the guess that matches most of the output's ending, and of several such, the nearest.
    """
    done = len(output)
    if tuple(guess[:done]) == tuple(output):
        return list(guess[done : done + MAX_CHAIN])

    def matched(end: int) -> int:
        """How many tokens before `end` in the guess are the output's last."""
        most = min(end, done, MAX_CHAIN)
        return next((n for n in range(most) if guess[end - 1 - n] != output[-1 - n]), most)

    end = max(range(len(guess) + 1), key=lambda end: (matched(end), -abs(end - done)))
    return list(guess[end : end + min(MAX_CHAIN, _DRAFTS_PER_MATCHED * matched(end))])

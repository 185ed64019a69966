"""Sending a round to the ranks: whole, or in halves when a grammar must see the drafts first."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from dist_specdec.protocol import Step, StepResult, Work
from dist_specdec.text.grammar import Grammar

Send = Callable[[Step], StepResult]


def run_round(step: Step, grammars: Mapping[int, Grammar], send: Send) -> StepResult:
    """Run `step` on the ranks. `grammars` has those of the sequences that have one, by slot."""
    constrained = [work for work in step.work if work.slot in grammars]
    for work in constrained:
        _constrain(work, grammars[work.slot])  # which also keeps the drafter's first draft legal
    if any(work.chain for work in constrained):
        return _propose_then_verify(step, grammars, send)
    return send(step)


def _propose_then_verify(step: Step, grammars: Mapping[int, Grammar], send: Send) -> StepResult:
    """Run a round as two steps, since the mask of a row depends on the drafts before it."""
    proposal = send(replace(step, verifies=False))

    verification = Step()
    for work, proposed in zip(step.work, proposal.outcomes, strict=True):
        second_half = replace(
            work,
            new_tokens=[],
            draft_start=work.draft_end,
            chain=0,
            scratch=0,
            given=proposed.drafts,
        )
        if work.slot in grammars:
            _constrain(second_half, grammars[work.slot])
        verification.work.append(second_half)
    result = send(verification)

    for outcome, proposed in zip(result.outcomes, proposal.outcomes, strict=True):
        outcome.drafts = proposed.drafts[: len(outcome.tokens)]  # an illegal one counts as rejected
    result.draft_s += proposal.draft_s + proposal.verify_s  # all of that step was for the drafts
    result.draft_collectives_s += proposal.draft_collectives_s
    return result


def _constrain(work: Work, grammar: Grammar) -> None:
    """Mask each row that samples, and drop the drafts whose rows cannot be reached."""
    if work.samples:
        work.masks = grammar.masks(work.given)
        work.given = work.given[: len(work.masks) - 1]

"""Sending a round to the ranks: whole, or in halves when a grammar must see the drafts first."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dist_specdec.protocol import Step, StepResult, Work
from dist_specdec.text.grammar import Grammar


def run_round(
    step: Step, grammars: Sequence[Grammar | None], send: Callable[[Step], StepResult]
) -> StepResult:
    """`grammars[i]` belongs to `step.work[i]`."""
    pairs = list(zip(step.work, grammars, strict=False))
    for work, grammar in pairs:
        _guide(work, grammar)  # which also keeps the drafter's first draft legal
    if not any(grammar and work.chain for work, grammar in pairs):
        return send(step)

    proposal = send(replace(step, verifies=False))
    second = Step()
    for (work, grammar), outcome in zip(pairs, proposal.outcomes, strict=True):
        rest = replace(work, new_tokens=[], draft_start=work.draft_end, chain=0, scratch=0)
        rest.given = outcome.drafts
        _guide(rest, grammar)
        second.work.append(rest)
    result = send(second)
    for outcome, proposed in zip(result.outcomes, proposal.outcomes, strict=True):
        outcome.drafts = proposed.drafts[: len(outcome.tokens)]  # an illegal one counts as rejected
    result.draft_s += proposal.draft_s
    result.draft_collectives_s += proposal.draft_collectives_s
    return result


def _guide(work: Work, grammar: Grammar | None) -> None:
    """Mask each row, and drop the drafts whose rows cannot be reached."""
    if grammar and work.samples:
        work.masks = grammar.masks(work.given)
        work.given = work.given[: len(work.masks) - 1]

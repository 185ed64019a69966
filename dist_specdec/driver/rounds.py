"""Sending a round to the ranks: whole, or in halves when a grammar must see the drafts first."""

from collections.abc import Callable, Mapping

from dist_specdec import halves
from dist_specdec.protocol import ROOT, Step, StepResult, Work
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
    proposal = send(halves.first_half(step))
    verification = halves.second_half(step, proposal)
    for work in verification.work:
        if work.slot in grammars:
            _constrain(work, grammars[work.slot])
    result = send(verification)
    for outcome, proposed in zip(result.outcomes, proposal.outcomes, strict=True):
        if not proposed.parents:  # a chain's illegal draft counts as rejected
            outcome.drafts = proposed.drafts[: len(outcome.tokens)]
    return halves.joined(proposal, result)


def _constrain(work: Work, grammar: Grammar) -> None:
    """Mask each row that samples, and drop the drafts whose rows cannot be reached."""
    if not work.samples:
        return
    if work.chain:  # the rest must wait for the drafts
        work.masks = [grammar.next_mask]
        return
    parents = work.given_parents
    masks = grammar.masks(work.given, parents)
    legal = sorted(masks)
    work.masks = [masks[node] for node in legal]
    work.given = [work.given[draft] for draft in legal[1:]]
    if work.parents:
        work.parents = [ROOT + legal.index(parents[draft]) for draft in legal[1:]]

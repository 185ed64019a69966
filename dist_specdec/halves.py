"""A round as two steps, one that proposes and one that verifies, so that a host can act between.

The driver does this for a grammar, whose masks depend on the drafts. A rank does it for a search
whose drafts it must count before it can lay out the target's pass.
"""

from dataclasses import replace

from dist_specdec.protocol import Step, StepResult


def first_half(step: Step) -> Step:
    """The step that only proposes."""
    return replace(step, verifies=False)


def second_half(step: Step, proposal: StepResult) -> Step:
    """The step that verifies what the first half of `step` proposed."""
    verification = Step()
    for work, proposed in zip(step.work, proposal.outcomes, strict=True):
        verification.work.append(
            replace(
                work,
                new_tokens=[],
                draft_start=work.draft_end,
                chain=0,
                scratch=0,
                search=None,
                given=proposed.drafts,
                parents=proposed.parents,
            )
        )
    return verification


def joined(proposal: StepResult, result: StepResult) -> StepResult:
    """The second half's `result`, made that of the whole round."""
    for outcome, proposed in zip(result.outcomes, proposal.outcomes, strict=True):
        outcome.drafting = proposed.drafting
    result.draft_s += proposal.draft_s + proposal.verify_s  # all of that step was for the drafts
    result.halving_s = proposal.halving_s
    result.draft_collectives_s += proposal.draft_collectives_s
    return result

"""Steps that compile kernels and capture graphs before the first request would wait for that.

They run in a spare slot, so no real page is written.
"""

from dist_specdec.confidence import Calibration
from dist_specdec.config.plan import Plan
from dist_specdec.protocol import Admission, Sampling, Search, Step, Work
from dist_specdec.rank.graphs import padded_rows
from dist_specdec.rank.recording import MOST_CAPTURED_NODES, padded_sequences
from dist_specdec.rank.runner import Runner

_SAMPLINGS = Sampling(), Sampling(temperature=1, top_p=0.5)  # a round has a graph for each kind
_TREE_SIDE = 2  # the depth and the width of the tree that is run
_TREE_POSITIONS = 32  # enough for that tree, and for a drafter's block


def warmed_rows(plan: Plan) -> int:
    """The longest prefill of the warm-up: the most rows of a pass, if one sequence has room."""
    options, chain = plan.options, _usual_chain(plan)
    most = options.max_batch_tokens + (plan.most_drafts if plan.speculates else 0)
    scratch = plan.draft.scratch(chain) if plan.draft else 0
    return min(most, plan.max_seq_len - (2 + chain) - scratch)  # its token and the round's follow


def warm_up(runner: Runner) -> None:
    """Run a prefill of each padded size, and rounds of each: plain, and with the usual chain.

    The largest go first, so that the others reuse their memory. Trees come in too many shapes for
    that, so one small one compiles their kernels, and each shape is captured at its first use.
    """
    plan = runner.plan
    chain = _usual_chain(plan)
    if (longest := warmed_rows(plan)) < 1:
        return
    for rows in sorted({min(padded_rows(n + 1), longest) for n in range(longest)}, reverse=True):
        runner.step(_prefill(plan, rows, _SAMPLINGS[0]))
        runner.step(_round(plan, rows, chain))  # where the drafter catches up on it

    most = plan.options.max_batch if runner.recorded else 1
    for sequences in sorted({padded_sequences(n + 1, most) for n in range(most)}, reverse=True):
        for sampling in _SAMPLINGS:
            for drafts in sorted({0, chain}, reverse=True):
                if sequences * (1 + drafts) <= MOST_CAPTURED_NODES:
                    runner.step(_prefill(plan, 1, sampling))
                    runner.step(_round(plan, 1, drafts), pad_to=sequences)
    if not plan.why_no_trees and plan.max_seq_len >= _TREE_POSITIONS:
        for sampling in _SAMPLINGS:
            runner.step(_prefill(plan, 1, sampling))
            runner.step(_tree_round(plan))


def _usual_chain(plan: Plan) -> int:
    """The engine's chain, or the one that `auto` starts from."""
    if plan.draft is None:
        return 0
    wanted = plan.draft.suggested_chain if plan.options.chain == "auto" else plan.options.chain
    return min(wanted, plan.draft.longest_chain)


def _prefill(plan: Plan, rows: int, sampling: Sampling) -> Step:
    slot = plan.options.max_batch
    work = Work(slot, [0] * rows, start=0, end=rows, samples=True, drafting=bool(plan.draft))
    return Step(admissions=[Admission(slot, rows, sampling)], work=[work])


def _round(plan: Plan, prefilled: int, chain: int) -> Step:
    """The round that follows `_prefill`."""
    work = Work(plan.options.max_batch, [0], start=prefilled, end=prefilled + 1, samples=True)
    if draft := plan.draft:
        work.drafting = True
        work.draft_end = work.end - draft.lookahead if chain else 0
        work.chain = chain
        work.scratch = draft.scratch(chain)
    return Step(work=[work])


def _tree_round(plan: Plan) -> Step:
    """A round with a small tree, to follow a `_prefill` of one row."""
    assert plan.draft
    step = _round(plan, 1, min(_TREE_SIDE, plan.draft.longest_chain))
    (work,) = step.work
    work.search = Search(_TREE_SIDE, least=_TREE_SIDE, most=_TREE_SIDE)
    work.scratch = plan.draft.scratch(work.chain, _TREE_SIDE)
    step.calibrations = [Calibration()] * work.chain
    return step

"""Steps that compile kernels and capture graphs before the first request would wait for that."""

from collections.abc import Iterator

from dist_specdec.config.caches import BUCKETS
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.protocol import Admission, Sampling, Step, Work

_CHAIN = 2  # the shortest that feeds a draft back to the drafter


def warm_up_steps(plan: Plan) -> Iterator[Step]:
    """A prefill at each graph's size and, with a drafter, a round after each.

    They run in a spare slot, so no real page is written.
    """
    options, draft = plan.options, plan.draft
    slot = options.max_batch
    most = options.max_batch_tokens + (options.max_batch * MAX_CHAIN if plan.speculates else 0)
    scratch = draft.scratch(_CHAIN) if draft else 0
    room = plan.max_seq_len - (2 + _CHAIN) - scratch  # the prefill's token, and the round's
    sizes = {min(size, most, room) for size in (*BUCKETS, options.max_batch_tokens)}
    for index, rows in enumerate(sorted(sizes, reverse=True)):  # smaller graphs reuse the memory
        if rows < 1:
            return
        admission = Admission(slot, rows, Sampling(temperature=index % 2))
        prefill = Work(slot, [0] * rows, start=0, end=rows, samples=True, drafting=bool(draft))
        yield Step(admissions=[admission], work=[prefill])
        if draft:
            decode = Work(slot, [0], start=rows, end=rows + 1, samples=True, drafting=True)
            decode.draft_end = rows + 1 - draft.lookahead
            decode.chain = _CHAIN
            decode.scratch = scratch
            yield Step(work=[decode])

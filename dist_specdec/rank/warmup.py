"""Steps that compile kernels and capture graphs before the first request would wait for that."""

from collections.abc import Iterator

from dist_specdec.config.caches import BUCKETS
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.protocol import Admission, Sampling, Step, Work


def warm_up_steps(plan: Plan) -> Iterator[Step]:
    """They run in a spare slot, so no real page is written."""
    options, draft = plan.options, plan.draft
    slot = options.max_batch
    most = options.max_batch_tokens + options.max_batch * MAX_CHAIN * plan.speculates
    scratch = draft.scratch(2) if draft else 0
    room = plan.max_seq_len - 4 - scratch
    sizes = {min(size, most, room) for size in (*BUCKETS, options.max_batch_tokens)}
    for index, rows in enumerate(sorted(sizes, reverse=True)):  # smaller graphs reuse the memory
        if rows < 1:
            return
        admission = Admission(slot, rows, Sampling(temperature=index % 2))
        yield Step([admission], [], [Work(slot, [0] * rows, 0, rows, True, bool(draft))])
        if draft:
            caught_up = rows + 1 - draft.lookahead
            yield Step(work=[Work(slot, [0], rows, rows + 1, True, True, 0, caught_up, 2, scratch)])

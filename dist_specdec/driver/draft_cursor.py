"""How far the drafter has read one sequence, and what it is to read next."""

import operator
from collections.abc import Sequence
from itertools import starmap, takewhile

from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import MAX_LAG, Draft, Plan
from dist_specdec.driver.block_table import BlockTable, longest_hit
from dist_specdec.driver.generation import Generation
from dist_specdec.protocol import Drafting, Search, Work


class DraftCursor:
    """The number of valid rows in the drafter's KV cache for one sequence.

    `RunningSequence` calls `plan` before a step and `commit` after it. In a step the drafter first
    catches up on committed tokens, and then proposes, which writes scratch rows past them. `commit`
    decides how many of those count. The others are overwritten by the next catching up.

    For example, with 10 tokens committed, a chain of 3 drafts, and only the first accepted:

                                        a draft model       an EAGLE head
        its row t reads                 token t             token t + 1, the target's state at t
        `length` before                 9                   8
        `plan`: catch up on rows        [9, 10)             [8, 9)
        `plan`: scratch rows            10 and 11           9 and 10
        `length` after `commit`         11                  9
        the next `plan` catches up on   [11, 12)            [9, 11)

    The scratch rows read the first two drafts; the last is never fed back. The round commits two
    tokens: the first draft, and the target's own in place of the second. The draft model keeps row
    10, since it read the right token. The head keeps neither row, since it built them on its own
    estimates of the target's states. It writes them again from the true ones.

    No drafter keeps the scratch rows of a tree that branches, since they are out of order.
    """

    def __init__(self, plan: Plan, draft: Draft, generation: Generation) -> None:
        self._plan = plan
        self._draft = draft
        self._generation = generation
        self.length = 0

    @classmethod
    def open(cls, plan: Plan, generation: Generation) -> "DraftCursor | None":
        """A cursor for a request, or None if there is no drafter or the request is too long."""
        if plan.draft is None or not generation.source.fits(plan.draft.checkpoint):
            return None
        cursor = cls(plan, plan.draft, generation)
        return None if cursor.exhausted else cursor

    @property
    def exhausted(self) -> bool:
        """Whether the sequence has outgrown the drafter's positions."""
        return self._longest_chain() <= 0

    @property
    def allows_prefix_cache(self) -> bool:
        """Whether the target may skip a cached prefix, of which the drafter then gets no taps."""
        return not self._draft.needs_every_tap

    def start_on_cache(
        self, target_tables: Sequence[BlockTable], draft_tables: Sequence[BlockTable], limit: int
    ) -> int:
        """Start after the drafter's cached pages. Returns how many the target may skip.

        That is at most `limit`. A drafter fed by the target cannot fill a gap that the target
        skips, so its missing pages shorten the target's hit too. Any other catches up by itself.
        """
        required = [*target_tables, *draft_tables] if self._draft.reads_target else target_tables
        target_pages = longest_hit(required, limit)
        self.length = longest_hit(draft_tables, target_pages) * PAGE
        return target_pages

    def plan(self, work: Work, chain: int, decoding: bool, budget: int) -> None:
        """Fill in the drafter's part of `work`: the rows to catch up on, and the drafts to propose.

        `chain` is the number of drafts wanted, or 0 to let the drafter rest. `decoding` is false
        during a prefill. `budget` is what the step has left of `Plan.draft_budget`.
        """
        end, chain = self._aim(work.start, chain, decoding)
        if self._draft.reads_target:  # its taps wait for no other sequence, but must fit its pool
            budget = self._plan.draft_budget + MAX_CHAIN - chain
        if end - self.length > budget:  # plain rounds until it has caught up
            end = self.length + budget
            chain = 0
        work.drafting = True
        work.draft_start = self.length
        work.draft_end = end
        work.chain = chain
        work.scratch = min(self._draft.scratch(chain), self._plan.max_seq_len - end)

    def plan_search(self, work: Work, search: Search) -> None:
        """Have planned `work` search, within the rows that the caches have for a sequence."""
        if not work.chain:
            work.given = ()  # they were to be one branch among others
            return
        room = min(
            self._plan.max_seq_len - work.draft_end,
            self._plan.draft_in_flight - (work.draft_end - work.draft_start),
        )
        width = search.width
        while width > 1 and self._draft.scratch(work.chain, width) > room:
            width -= 1
        candidates = work.chain * width + len(work.given)
        most = min(search.most, candidates, self._plan.max_seq_len - 1 - work.end)
        work.search = Search(width, min(search.least, most), most, search.given_chances)
        work.scratch = min(self._draft.scratch(work.chain, width), room)

    def commit(self, work: Work, drafting: Drafting | None, accepted: int, limit: int) -> None:
        """Keep the rows caught up on, and any scratch rows that are right, up to `limit` in all."""
        kept = 0
        if self._draft.keeps_drafts and drafting:
            pairs = zip(drafting.fed, self._generation.tokens[work.end :], strict=False)
            kept = len(list(takewhile(bool, starmap(operator.eq, pairs))))
        elif self._draft.keeps_drafts:
            kept = min(accepted, work.scratch)
        self.length = min(work.draft_end + kept, limit)

    def _aim(self, target_length: int, chain: int, decoding: bool) -> tuple[int, int]:
        """The row to catch up to and the drafts to propose, if the budget allows."""
        if chain and decoding:
            chain = min(chain, self._generation.room_for_drafts, self._longest_chain())
            return (self._rows_to_propose() if chain else target_length), chain
        lags_too_far = self._draft.reads_target and target_length - self.length >= MAX_LAG
        if chain or lags_too_far:  # a prefill gets no drafts yet, but its drafter keeps pace
            return target_length, 0
        return self.length, 0

    def _rows_to_propose(self) -> int:
        """The rows that the drafter must have in order to propose."""
        return len(self._generation.tokens) - self._draft.lookahead

    def _longest_chain(self) -> int:
        """The longest chain that the drafter and its position limit allow."""
        room = self._draft.checkpoint.shape.position_limit - self._rows_to_propose() + 1
        return min(room, self._draft.longest_chain)

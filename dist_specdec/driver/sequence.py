"""A running request's place on the ranks: its slot, its pages and how far each model has read."""

from collections.abc import Sequence as Many

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.suffix.automaton import SuffixAutomaton
from dist_specdec.driver.block_table import BlockTable, PageKeys, longest_hit
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.protocol import Work


class Sequence:
    """Lives from admission to finish or preemption, and starts on whatever the cache holds."""

    def __init__(
        self, generation: Generation, slot: int, plan: Plan, pools: Many[PagePool]
    ) -> None:
        self.generation, self.tokens, self.slot = generation, generation.tokens, slot
        self._draft = plan.draft
        self.decoding = False  # the prefill is over: all tokens but the newest are in the cache
        # If the prefill ends the request, the drafter's pages could only stand in the way of a hit.
        has_rounds = generation.limit > len(self.tokens) + 1
        self.drafting = bool(plan.draft and generation.chain and has_rounds) and self.draft_room > 0
        if plan.draft and len(generation.source) > plan.draft.checkpoint.shape.max_positions:
            self.drafting = False
        self.announced = 0  # tokens that the ranks have

        searches = plan.suffix and generation.chain and has_rounds
        self.automaton = SuffixAutomaton(self.tokens) if searches else None
        self.match: tuple[int, list[int]] = (0, [])  # its length, and what followed it

        gapless = self.drafting and plan.draft and plan.draft.needs_every_tap
        # Every row of a decoder depends on its source, which a page's key does not name.
        shares = not (gapless or any(group.per_request or group.source for group in plan.groups))
        keys = PageKeys(self.tokens) if plan.options.prefix_cache and shares else None
        self.tables = [
            BlockTable(index, group, pools[index], keys)
            for index, group in enumerate(plan.groups)
            if self.drafting or not group.draft
        ]
        draft_tables = [table for table in self.tables if table.group.draft]
        # A drafter fed by the target cannot fill a gap that the target skips.
        bound = plan.draft and plan.draft.reads_target
        needed = [table for table in self.tables if bound or not table.group.draft]
        hit = longest_hit(needed, (len(self.tokens) - 1) // PAGE)  # a row must remain, for logits
        draft_hit = longest_hit(draft_tables, hit)
        for table in self.tables:
            table.adopt(draft_hit if table.group.draft else hit)
        self.length, self.draft_length = hit * PAGE, draft_hit * PAGE  # valid rows

    @property
    def draft_goal(self) -> int:
        """The rows that the drafter must have in order to propose."""
        assert self._draft
        return len(self.tokens) - self._draft.lookahead

    @property
    def draft_room(self) -> int:
        """The longest chain that the drafter and its position limit allow."""
        assert self._draft
        room = self._draft.checkpoint.shape.max_positions - self.draft_goal + 1
        return min(room, self._draft.longest_chain)

    def prefill_fits(self) -> bool:
        """Whether the rest of the prompt has room, without which admitting it would be wasted."""
        for table in self.tables:
            rows = len(self.generation.source if table.group.source else self.tokens)
            needed = min(table.group.held(rows), pages_for(rows) - table.first)
            if table.pool.free + len(table.pages) - table.first < needed:
                return False
        return True

    def rows_after(self, work: Work, table: BlockTable) -> int:
        if table.group.source:
            return len(self.generation.source)
        return work.draft_end + work.scratch if table.group.draft else work.end + work.drafts

    def commit(self, work: Work, accepted: int) -> None:
        """Keep the accepted rows. Call this after the step's tokens have been emitted."""
        known = len(self.tokens) - 1 if work.samples else work.end  # a stop may cut a chain short
        self.length = min(work.end + accepted, known)
        self.decoding = work.samples
        if self.automaton:  # it keeps pace with a prefill, so that no step reads a whole prompt
            self.automaton.read_to(self.length + 1)
            self.match = self.automaton.match(MAX_CHAIN)
        if self.drafting:
            assert self._draft
            kept = min(accepted, work.scratch) if self._draft.keeps_drafts else 0
            self.draft_length = min(work.draft_end + kept, known)
        for table in self.tables:
            if not table.group.source:
                table.commit(self.draft_length if table.group.draft else self.length)
        if self.drafting and self.draft_room <= 0:
            self.drafting = False
            for table in self.tables:
                if table.group.draft:
                    table.release()
            self.tables = [table for table in self.tables if not table.group.draft]

    def release(self) -> None:
        for table in self.tables:
            table.release()

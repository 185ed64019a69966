"""A running request's place on the ranks: its slot, its pages and how far each model has read."""

from collections.abc import Sequence
from dataclasses import dataclass

from dist_specdec.config.caches import PAGE
from dist_specdec.config.plan import Plan
from dist_specdec.driver.block_table import BlockTable, PageKeys, longest_hit
from dist_specdec.driver.draft_cursor import DraftCursor
from dist_specdec.driver.generation import Generation, count_accepted
from dist_specdec.driver.kv_groups import KvGroup
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.protocol import Admission, NewPages, Outcome, Search, Work


@dataclass(slots=True)
class Proposal:
    """The drafts wanted for one sequence's next round: none for a plain one."""

    given: Sequence[int] = ()  # tokens that the driver already has
    chain: int = 0  # the number that the drafter is to propose on the ranks, each after the last
    search: Search | None = None  # only with this may there be drafts of both kinds


class RunningSequence:
    """A request that holds a slot and KV pages on the ranks. The `Scheduler` makes and drops it.

    It lives from admission to finish or preemption, and starts on whatever the prefix cache holds.
    Its `Generation`, with the tokens, outlives a preemption. It holds no page until
    `adopt_prefix`, so the scheduler can make one for each attention group and compare their hits.

    `length` counts the valid rows in the target's KV cache, and `cursor.length` those in the
    drafter's. The ranks keep neither number: every `Work` tells them where to write next.
    """

    def __init__(self, generation: Generation, slot: int, plan: Plan, group: KvGroup) -> None:
        self.generation = generation
        self.tokens = generation.tokens  # the same list, which grows
        self.slot = slot
        self.group = group
        self.decoding = False  # the prefill is over: all tokens but the newest are in the cache
        self._tokens_sent = 0  # that the ranks have

        # If the prefill ends the request, the drafter's pages could only stand in the way of a hit.
        self.speculates = bool(generation.chain) and generation.room_for_drafts > 0
        # None if the drafter does not follow this sequence.
        self.cursor = DraftCursor.open(plan, generation) if self.speculates else None

        keys = PageKeys(self.tokens) if self._may_share_pages(plan) else None
        self.tables = [
            generation.source.block_table(index, layers, group.pools[layers.pool], keys)
            for index, layers in enumerate(plan.cache_groups)
            if self.cursor or not layers.draft
        ]
        self.length = self._find_cached_prefix() * PAGE

    def adopt_prefix(self) -> None:
        """Hold the cached pages that it found, which must not have been evicted since."""
        for table in self.tables:
            table.adopt(self.valid_rows(table) // PAGE)

    def valid_rows(self, table: BlockTable) -> int:
        """The length of the model, target or drafter, that `table` belongs to."""
        return self.cursor.length if self.cursor and table.group.draft else self.length

    def lacks_for_prefill(self, pool: PagePool) -> int:
        """The blocks that it has yet to take from `pool` before it has read all its tokens."""
        rows = self.generation.rows_to_read
        return sum(table.lacks_in_steps(rows) for table in self.tables if table.pool is pool)

    def admission(self) -> Admission:
        """The message that gives this sequence its slot on the ranks."""
        generation = self.generation
        return Admission(
            slot=self.slot,
            prompt_len=generation.prompt_len,
            sampling=generation.sampling,
            source=generation.source.tokens,
            attention_group=self.group.index,
        )

    def plan(self, proposal: Proposal, budget: int, draft_budget: int) -> Work:
        """This sequence's part of the next step. Nothing changes until it is reserved.

        The target reads up to `budget` committed tokens, and then the drafts. The drafter may catch
        up on `draft_budget` rows before it proposes.
        """
        generation = self.generation
        end = min(generation.rows_to_read, self.length + budget)
        samples = generation.generates and end == len(self.tokens)
        work = Work(
            slot=self.slot,
            new_tokens=self.tokens[self._tokens_sent :],
            start=self.length,
            end=end,
            samples=samples,
            given=proposal.given if samples else (),
        )
        if unscored := generation.unscored_rows:  # a resumed prefill scores no row twice
            work.scored = range(unscored.start, min(unscored.stop, end))
        if self.cursor:
            self.cursor.plan(work, proposal.chain, self.decoding, draft_budget)
            if proposal.search:
                self.cursor.plan_search(work, proposal.search)
        return work

    def budget_used(self, work: Work) -> int:
        """How much of a step's token budget `work` takes. Drafts take none."""
        return work.end - work.start + self.generation.source.rows_encoded_in(work)

    def reserve(self, work: Work) -> list[NewPages] | PagePool:
        """Take pages for all that `work` may write, which must then be sent to the ranks.

        Returns the pages that the ranks have yet to hear of. If a pool has too few, it takes none
        and returns that pool.
        """
        target_rows = work.end + work.drafts
        draft_rows = work.draft_end + work.scratch
        needs = [(table, draft_rows if table.group.draft else target_rows) for table in self.tables]
        lacking: dict[PagePool, int] = {}
        for table, rows in needs:
            if blocks := table.lacks(rows):
                lacking[table.pool] = lacking.get(table.pool, 0) + blocks
                if lacking[table.pool] > table.pool.free:
                    return table.pool
        self._tokens_sent = len(self.tokens)
        return [pages for table, rows in needs for pages in table.grow(rows, self.slot)]

    def commit(self, part: "SequenceResult") -> None:
        """Keep the rows of accepted drafts, and trim those of rejected ones.

        The trim moves no data and sends no message. The lengths simply stop short of the rejected
        rows, so the next `Work` has every rank write over them. Pages that hold nothing else go
        back to the pool.

        Call this after the step's tokens have been emitted.
        """
        work, accepted = part.work, part.accepted
        # The newest token has no row yet, and a stop may have cut the accepted drafts short.
        limit = len(self.tokens) - 1 if work.samples else work.end
        self.length = min(work.end + accepted, limit)
        self.decoding = work.samples
        if self.cursor:
            self.cursor.commit(work, part.outcome.drafting, accepted, limit)
        for table in self.tables:
            table.commit(self.valid_rows(table))
        if self.cursor and self.cursor.exhausted:
            self._stop_drafting()

    def release(self) -> None:
        """Give all pages back. Those in the prefix cache stay findable."""
        for table in self.tables:
            table.release()

    def _may_share_pages(self, plan: Plan) -> bool:
        return (
            plan.options.prefix_cache
            and not any(group.per_request for group in plan.cache_groups)
            and self.generation.source.allows_prefix_cache(plan.cache_groups)
            and (self.cursor is None or self.cursor.allows_prefix_cache)
        )

    def _find_cached_prefix(self) -> int:
        """The number of pages that the target can skip. This also starts the drafter's cursor."""
        # A cached row has no logits, so the last row must remain, and any that are to be scored.
        unscored = self.generation.unscored_rows
        limit = (unscored.start if unscored else self.generation.rows_to_read - 1) // PAGE
        if self.cursor is None:
            return longest_hit(self.tables, limit)
        target_tables = [table for table in self.tables if not table.group.draft]
        draft_tables = [table for table in self.tables if table.group.draft]
        return self.cursor.start_on_cache(target_tables, draft_tables, limit)

    def _stop_drafting(self) -> None:
        self.cursor = None
        for table in self.tables:
            if table.group.draft:
                table.release()
        self.tables = [table for table in self.tables if not table.group.draft]


@dataclass(slots=True)
class SequenceResult:
    """One sequence's part of a finished step. The `Scheduler` shows it to the `Speculator`."""

    sequence: RunningSequence
    work: Work
    outcome: Outcome
    accepted: int  # drafts
    is_round: bool  # a round of decoding, or the end of a prefill that verified given drafts

    @property
    def rows(self) -> int:
        """The rows that it had in the target's pass."""
        work = self.work
        return work.end - work.start + len(self.outcome.drafts) if work.search else work.rows

    @property
    def depth(self) -> int:
        """How deep the drafter went."""
        return self.outcome.drafting.depth if self.outcome.drafting else self.work.chain

    @classmethod
    def of(cls, sequence: RunningSequence, work: Work, outcome: Outcome) -> "SequenceResult":
        """Judge `outcome`, before the sequence has committed it."""
        is_round = sequence.decoding or bool(work.given)
        return cls(sequence, work, outcome, count_accepted(outcome), is_round)

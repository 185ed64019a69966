"""Continuous batching: who runs in the next step, and what becomes of its result."""

from collections import deque
from collections.abc import Container, Iterator
from itertools import filterfalse, takewhile

from dist_specdec.config.plan import Plan
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.kv_groups import KvGroup, KvGroups, admission_cost
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.driver.sequence import Proposal, RunningSequence, SequenceResult
from dist_specdec.driver.speculation.speculator import Speculator
from dist_specdec.errors import Error
from dist_specdec.protocol import Step, StepResult
from dist_specdec.results import FinishReason
from dist_specdec.text.grammar import Grammar

_MASK_WAIT_S = 0.005  # with nothing else to run; the driver then looks for new requests


class Scheduler:
    """Builds each step from the running and waiting requests, and applies its result to them.

    The `Driver` appends requests to `waiting`, and calls `schedule` and `complete` in turn while
    the scheduler is `busy`.

    Oldest first. When a pool runs out the youngest that draws on it is preempted, so the oldest
    always finishes.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._speculator = Speculator(plan)
        self.groups = KvGroups(plan)
        self.tokens_per_step = plan.options.max_batch_tokens  # the driver lowers it for slow ranks
        self.waiting: deque[Generation] = deque()
        self.running: list[RunningSequence] = []  # oldest first
        self._free_slots = list(reversed(range(plan.options.max_batch)))
        self._retired: list[int] = []  # slots that were freed since the last step

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def requests(self) -> list[Generation]:
        """Those that are running, and then those that wait."""
        return [*(sequence.generation for sequence in self.running), *self.waiting]

    @property
    def grammars(self) -> dict[int, Grammar]:
        """The grammar of each running sequence that has one, by slot."""
        return {s.slot: s.generation.grammar for s in self.running if s.generation.grammar}

    def stop_within_rounds(self, stops: bool) -> None:
        """Say whether the ranks can afford to decide between a round's passes how far to go."""
        self._speculator.drafter.stops_in_round = stops

    def schedule(self, allowed: Container[Generation] | None = None) -> Step:
        """The next step: running sequences, then waiting ones, until the token budget is spent.

        Requests that are not `allowed` sit it out, and so does one whose grammar is slow, until it
        has its next mask. If that leaves no work, the step must not be sent.
        """
        self._end_failed_grammars(allowed)
        step = Step()
        budget = self.tokens_per_step
        draft_budget = self._plan.draft_budget
        arriving = min(len(self.waiting), len(self._free_slots))
        self._speculator.prepare(self._batch(allowed), arriving)
        sitting_out = 0
        while budget > 0:
            batch = self._batch(allowed)
            scheduled = len(step.work) + sitting_out
            if scheduled == len(batch):
                if self._admit(step, allowed):
                    continue
                break
            sequence = batch[scheduled]
            if lacks_mask(sequence.generation):
                sitting_out += 1
                continue
            proposal = self._propose(sequence, len(batch))
            work = sequence.plan(proposal, budget, draft_budget)
            pages = sequence.reserve(work)
            if isinstance(pages, PagePool):
                self._relieve(pages)  # which may preempt this very sequence
                continue
            step.pages += pages
            step.work.append(work)
            budget -= sequence.budget_used(work)
            draft_budget -= work.draft_end - work.draft_start
        if not step.work:
            self._await_mask(allowed)
            return step
        step.retired = self._retired
        self._retired = []
        self._speculator.finish(step)
        return step

    def complete(self, step: Step, result: StepResult, wall: float) -> None:
        """Take in a step's result: emit accepted tokens, trim the rest and retire what has ended.

        `wall` is the whole step's time in seconds, the driver's share included.
        """
        by_slot = {sequence.slot: sequence for sequence in self.running}
        parts = [
            SequenceResult.of(by_slot[work.slot], work, outcome)
            for work, outcome in zip(step.work, result.outcomes, strict=True)
        ]
        self._speculator.observe(parts, result, wall)
        for part in parts:
            self._advance(part, result, wall)

    def end(self, generation: Generation, reason: FinishReason, error: Error | None = None) -> None:
        """End a request early, between steps."""
        if generation.finished:
            return
        for sequence in self.running:
            if sequence.generation is generation:
                self._retire(sequence)
                break
        else:
            self.waiting.remove(generation)
        self.groups.note_change()
        generation.finish(reason, error)

    def preempt_one(self, sparing: Container[Generation]) -> bool:
        """Take the slot and pages of the youngest sequence but those. False if there is none."""
        for sequence in reversed(self.running):
            if sequence.generation not in sparing:
                self._preempt(sequence)
                self.groups.note_change()
                return True
        return False

    def forget_ranks(self, plan: Plan | None = None) -> None:
        """Start again on ranks with empty caches. Each request will prefill what it has emitted.

        `plan` may give the new ranks larger pools.
        """
        while self.running:
            self._preempt(self.running[-1])
        self._plan = plan or self._plan
        self.groups = KvGroups(self._plan)

    def _advance(self, part: SequenceResult, result: StepResult, wall: float) -> None:
        """Move one sequence past a step: emit its tokens, commit its rows, and tell its client."""
        sequence = part.sequence
        generation = sequence.generation
        generation.recorder.count_time(result, wall, part.is_round)
        reason = generation.take_prompt_rows(part.work, part.outcome)
        if part.work.samples:
            reason = generation.emit(part.outcome, part.accepted, part.is_round)
        if reason or not sequence.decoding:  # a prefill publishes pages and moves its window
            self.groups.note_change()
        sequence.commit(part)
        if reason:
            self._retire(sequence)
            generation.finish(reason)
        elif part.work.samples:
            generation.report()

    def _batch(self, allowed: Container[Generation] | None) -> list[RunningSequence]:
        if allowed is None:
            return self.running
        return [sequence for sequence in self.running if sequence.generation in allowed]

    def _queue(self, allowed: Container[Generation] | None) -> Iterator[Generation]:
        return (each for each in self.waiting if allowed is None or each in allowed)

    def _propose(self, sequence: RunningSequence, batch_size: int) -> Proposal:
        """A sequence's drafts, unless its grammar would drop them unverified."""
        grammar = sequence.generation.grammar
        if grammar and not grammar.takes_drafts:
            return Proposal()
        return self._speculator.propose(sequence, batch_size)

    def _admit(self, step: Step, allowed: Container[Generation] | None) -> bool:
        """Start the oldest waiting request in `step`, if there is a slot and its prompt fits.

        One that lacks its mask keeps its place in the queue, but is passed over.
        """
        if not (self.waiting and self._free_slots and self.groups.admitting()):
            return False
        generation = next(filterfalse(lacks_mask, self._queue(allowed)), None)
        if generation is None:
            return False
        sequence = self._place(generation)
        if sequence is None:
            return False
        self.groups.note_admission(sequence.group)
        self.waiting.remove(generation)
        self._free_slots.pop()
        self.running.append(sequence)
        step.admissions.append(sequence.admission())
        if not generation.stats.preemptions:
            generation.stats.cached_tokens = sequence.length
        return True

    def _place(self, generation: Generation) -> RunningSequence | None:
        """The request as a sequence of the best attention group that has room for it, if any."""
        slot, groups = self._free_slots[-1], self.groups.admitting()
        candidates = [RunningSequence(generation, slot, self._plan, group) for group in groups]
        if len(candidates) > 1:
            candidates.sort(key=self._admission_cost)
        had_prefix = False
        for sequence in candidates:
            sequence.adopt_prefix()
            if self._prefill_fits(sequence):
                return sequence
            had_prefix |= any(table.blocks for table in sequence.tables)
            sequence.release()
        for group in groups:
            self._await_pages(group)
        # A group that still admits has just dropped its cache, without which the request may fit.
        return self._place(generation) if had_prefix and self.groups.admitting() else None

    def _admission_cost(self, candidate: RunningSequence) -> int:
        running = [len(each.tokens) for each in self.running if each.group is candidate.group]
        return admission_cost(candidate.length, running)

    def _constrained(
        self, allowed: Container[Generation] | None
    ) -> list[tuple[Generation, Grammar]]:
        """The requests with a grammar, of those that run and those that admission passes over."""
        running = (sequence.generation for sequence in self._batch(allowed))
        generations = [*running, *takewhile(lacks_mask, self._queue(allowed))]
        return [(each, each.grammar) for each in generations if each.grammar]

    def _end_failed_grammars(self, allowed: Container[Generation] | None) -> None:
        for generation, grammar in self._constrained(allowed):
            if failure := grammar.failure():
                self.end(generation, "error", failure)

    def _await_mask(self, allowed: Container[Generation] | None) -> None:
        for _, grammar in self._constrained(allowed)[:1]:
            grammar.wait(_MASK_WAIT_S)

    def _prefill_fits(self, sequence: RunningSequence) -> bool:
        """Whether a new sequence's prompt has room, without which admitting it would be wasted.

        Prefills under way come first: a drafter takes its pages a step after the target.
        """
        prefilling = [sequence, *(other for other in self.running if not other.decoding)]
        return all(
            sum(each.lacks_for_prefill(pool) for each in prefilling) <= pool.free
            for pool in sequence.group.pools
        )

    def _relieve(self, pool: PagePool) -> None:
        """Preempt the youngest sequence that draws on a full pool. Another group may take it."""
        youngest = next(each for each in reversed(self.running) if pool in each.group.pools)
        self._preempt(youngest)
        self._await_pages(youngest.group)

    def _await_pages(self, group: KvGroup) -> None:
        """Admit nothing more to a group until running sequences give pages back.

        If none draws on its pools, a sequence did not fit alone. That takes a cached prefix that
        several requests wrote, each into blocks of its own. Without the cache it is laid out anew.
        """
        in_use = {pool for sequence in self.running for pool in sequence.group.pools}
        group.short_of_pages = not in_use.isdisjoint(group.pools)
        if not group.short_of_pages:
            for pool in group.pools:
                pool.evict_all()

    def _preempt(self, sequence: RunningSequence) -> None:
        """Free a sequence's pages, and put its request at the head of the queue."""
        self._retire(sequence)
        sequence.generation.stats.preemptions += 1
        self.waiting.appendleft(sequence.generation)

    def _retire(self, sequence: RunningSequence) -> None:
        self.running.remove(sequence)
        sequence.release()
        self._free_slots.append(sequence.slot)
        self._retired.append(sequence.slot)


def lacks_mask(generation: Generation) -> bool:
    """Whether another thread has yet to work out the tokens that its grammar allows next."""
    return generation.grammar is not None and not generation.grammar.is_ready

"""Continuous batching: who runs in the next step, and what becomes of its result."""

from collections import deque
from collections.abc import Container, Iterator
from itertools import filterfalse, takewhile

from dist_specdec.config.plan import Plan
from dist_specdec.driver.generation import Generation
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

    Oldest first. When pages run out the youngest is preempted, so the oldest always finishes.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._speculator = Speculator(plan)
        self.pools = [PagePool(pool.blocks) for pool in plan.kv_pools]
        self.tokens_per_step = plan.options.max_batch_tokens  # the driver lowers it for slow ranks
        self.waiting: deque[Generation] = deque()
        self.running: list[RunningSequence] = []  # oldest first
        self._free_slots = list(reversed(range(plan.options.max_batch)))
        self._retired: list[int] = []  # slots that were freed since the last step
        # Pages ran short. Looking a prompt up costs its length, so admission waits for a change.
        self._short_of_pages = False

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
            if pages is None:
                self._preempt(self.running[-1])  # the youngest, which may be this very sequence
                self._await_pages()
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
        self._short_of_pages = False
        generation.finish(reason, error)

    def preempt_one(self, sparing: Container[Generation]) -> bool:
        """Take the slot and pages of the youngest sequence but those. False if there is none."""
        for sequence in reversed(self.running):
            if sequence.generation not in sparing:
                self._preempt(sequence)
                self._short_of_pages = False
                return True
        return False

    def forget_ranks(self, plan: Plan | None = None) -> None:
        """Start again on ranks with empty caches. Each request will prefill what it has emitted.

        `plan` may give the new ranks larger pools.
        """
        while self.running:
            self._preempt(self.running[-1])
        self._plan = plan or self._plan
        self.pools = [PagePool(pool.blocks) for pool in self._plan.kv_pools]
        self._short_of_pages = False

    def _advance(self, part: SequenceResult, result: StepResult, wall: float) -> None:
        """Move one sequence past a step: emit its tokens, commit its rows, and tell its client."""
        sequence = part.sequence
        generation = sequence.generation
        generation.recorder.count_time(result, wall, part.is_round)
        reason = generation.take_prompt_rows(part.work, part.outcome)
        if part.work.samples:
            reason = generation.emit(part.outcome, part.accepted, part.is_round)
        if reason or not sequence.decoding:  # a prefill publishes pages and moves its window
            self._short_of_pages = False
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
        if self._short_of_pages or not (self.waiting and self._free_slots):
            return False
        generation = next(filterfalse(lacks_mask, self._queue(allowed)), None)
        if generation is None:
            return False
        sequence = RunningSequence(generation, self._free_slots[-1], self._plan, self.pools)
        if not self._prefill_fits(sequence):
            cached = any(table.blocks for table in sequence.tables)
            sequence.release()
            self._await_pages()
            return cached and self._admit(step, allowed)
        self.waiting.remove(generation)
        self._free_slots.pop()
        self.running.append(sequence)
        step.admissions.append(sequence.admission())
        if not generation.stats.preemptions:
            generation.stats.cached_tokens = sequence.length
        return True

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
            for pool in self.pools
        )

    def _await_pages(self) -> None:
        """Admit nothing more until running sequences give pages back.

        If none is running, a sequence did not fit alone. That takes a cached prefix that several
        requests wrote, each into blocks of its own. Without the cache it is laid out afresh.
        """
        self._short_of_pages = bool(self.running)
        if not self.running:
            for pool in self.pools:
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

"""Continuous batching: who runs in the next step, and what becomes of its result."""

from collections import deque

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.suffix.automaton import MatchOdds
from dist_specdec.driver.generation import Generation, count_accepted
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.driver.sequence import Sequence
from dist_specdec.driver.speculation.auto_chain import ChainPolicy
from dist_specdec.driver.speculation.collapse import CollapseWatch
from dist_specdec.driver.speculation.guess import follow
from dist_specdec.errors import Error
from dist_specdec.protocol import Admission, Step, StepResult, Work
from dist_specdec.results import FinishReason

MAX_LAG = 64  # rows of taps that may wait for a resting drafter, per sequence


class Scheduler:
    """Oldest first. When pages run out the youngest is preempted, so the oldest always finishes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._policy = ChainPolicy(plan.draft)
        self._odds, self._watch = MatchOdds(), CollapseWatch()
        self.pools = [PagePool(group.pages) for group in plan.groups]
        self.tokens_per_step = plan.options.max_batch_tokens  # the driver lowers it for slow ranks
        self.waiting: deque[Generation] = deque()
        self.running: list[Sequence] = []
        self._slots = list(reversed(range(plan.options.max_batch)))
        # Pages ran short. Looking a prompt up costs its length, so admission waits for a change.
        self._crowded = False

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule(self) -> Step:
        """`step.work[i]` belongs to `running[i]`."""
        step = Step()
        budget, draft_budget = self.tokens_per_step, self._plan.draft_budget
        chains = self._chains()
        while budget > 0:
            if len(step.work) == len(self.running) and not self._admit(step):
                break
            sequence = self.running[len(step.work)]
            given = self._guessed(sequence.generation) or self._matched(sequence, chains)
            chain = 0 if given else chains.get(sequence.slot, 0)
            work = self._work(sequence, budget, draft_budget, chain)
            work.given = given if work.samples else ()
            rows = [(table, sequence.rows_after(work, table)) for table in sequence.tables]
            if any(table.lacks(count) > table.pool.free for table, count in rows):
                self._preempt()
                self._crowded = True
                continue
            for table, count in rows:
                step.pages += table.grow(count, sequence.slot)
            sequence.announced = len(sequence.tokens)
            step.work.append(work)
            budget -= work.end - work.start + (0 if work.start else len(sequence.generation.source))
            draft_budget -= work.draft_end - work.draft_start
        return step

    def complete(self, step: Step, result: StepResult, wall: float) -> None:
        """`wall` is the whole step's time, the driver's share included."""
        wall -= result.encode_s  # which no chain length changes
        accepted = [count_accepted(outcome) for outcome in result.outcomes]
        self._policy.observe(step.work, accepted, result, wall)
        for sequence, work, outcome, count in zip(
            list(self.running), step.work, result.outcomes, accepted, strict=False
        ):
            generation, reason = sequence.generation, None
            in_round = sequence.decoding or bool(work.given)  # a guess joins the prefill
            generation.stats.encode_s += result.encode_s
            if in_round:
                generation.count_round(outcome, count, result, wall)
                self._odds.observe(*sequence.match, outcome.tokens[: count + 1])
            if work.chain and outcome.drafts:
                self._watch.observe(work.end, count > 0)
            if work.samples:
                reason = generation.emit(outcome, count, in_round)
            if reason or not sequence.decoding:  # a prefill publishes pages and moves its window
                self._crowded = False
            sequence.commit(work, count)
            if reason:
                self._retire(sequence)
                generation.finish(reason)
            elif work.samples:
                generation.report()

    def end(self, generation: Generation, reason: FinishReason, error: Error | None = None) -> None:
        """End a request early, between steps."""
        if generation.finished:
            return
        if sequence := next((s for s in self.running if s.generation is generation), None):
            self._retire(sequence)
        else:
            self.waiting.remove(generation)
        self._crowded = False
        generation.finish(reason, error)

    def forget_ranks(self, plan: Plan | None = None) -> None:
        """The ranks' caches are gone: every request resumes by prefilling what it has emitted.

        `plan` may give the new ranks larger pools.
        """
        while self.running:
            self._preempt()
        self._plan = plan or self._plan
        self.pools = [PagePool(group.pages) for group in self._plan.groups]
        self._crowded = False

    def _chains(self) -> dict[int, int]:
        """By slot. A sequence in its prefill proposes nothing yet, but its drafter keeps pace."""
        chains, automatic, rows = {}, [], 0
        for sequence in self.running:
            chain = sequence.generation.chain if sequence.drafting else 0
            if chain == "auto":
                automatic.append(sequence)
            else:
                chains[sequence.slot] = chain
                rows += (1 + chain) * sequence.decoding
        if automatic:
            # If only one is to probe, the one with the least to catch up on costs least.
            automatic.sort(key=lambda s: (not s.decoding, s.length - s.draft_length))
            chosen = self._policy.choose(len(automatic), rows)
            chains.update(zip((sequence.slot for sequence in automatic), chosen, strict=True))
        return chains

    def _guessed(self, generation: Generation) -> list[int]:
        """Drafts from the request's guess. They cost nothing, so they come before any others."""
        if not (generation.guess and generation.chain):
            return []
        following = follow(generation.guess, generation.tokens[generation.prompt_len :])
        return following[: generation.limit - len(generation.tokens) - 1]

    def _matched(self, sequence: Sequence, chains: dict[int, int]) -> list[int]:
        """Drafts from the sequence's own text, if they are to stand in for the drafter's."""
        (match, following), generation = sequence.match, sequence.generation
        suffix = self._plan.suffix
        if not (suffix and sequence.decoding and following and match >= suffix.shortest):
            return []
        following = following[: generation.limit - len(sequence.tokens) - 1]
        if generation.chain != "auto":
            return following[: generation.chain] if match >= suffix.shortest_for_fixed_chain else []
        price, rival = self._policy.terms(len(self.running), chains.get(sequence.slot, 0))
        return following[: self._odds.best_count(match, len(following), price, rival)]

    def _work(self, sequence: Sequence, budget: int, draft_budget: int, chain: int) -> Work:
        known, start, drafted = len(sequence.tokens), sequence.length, sequence.draft_length
        end = min(known, start + budget)
        work = Work(sequence.slot, sequence.tokens[sequence.announced :], start, end, end == known)
        if not (sequence.drafting and (draft := self._plan.draft)):
            return work
        goal = drafted
        if chain and sequence.decoding:
            chain = min(chain, sequence.generation.limit - known - 1, sequence.draft_room)
            goal = sequence.draft_goal if chain else start
        elif chain or (draft.reads_target and start - drafted >= MAX_LAG):
            goal, chain = start, 0
        if draft.reads_target:  # its taps wait for no other sequence, but must fit its pool
            draft_budget = self._plan.draft_budget + MAX_CHAIN - chain
        if goal - drafted > draft_budget:
            goal, chain = drafted + draft_budget, 0  # plain rounds until it has caught up
        work.drafting, work.draft_start, work.draft_end, work.chain = True, drafted, goal, chain
        work.scratch = min(draft.scratch(chain), self._plan.max_seq_len - goal)
        return work

    def _admit(self, step: Step) -> bool:
        if self._crowded or not (self.waiting and self._slots):
            return False
        generation = self.waiting[0]
        sequence = Sequence(generation, self._slots[-1], self._plan, self.pools)
        if not sequence.prefill_fits():
            sequence.release()
            self._crowded = True
            return False
        self.waiting.popleft()
        self.running.append(sequence)
        slot, source = self._slots.pop(), generation.source
        step.admissions.append(Admission(slot, generation.prompt_len, generation.sampling, source))
        if not generation.stats.preemptions:
            generation.stats.cached_tokens = sequence.length
        return True

    def _preempt(self) -> None:
        sequence = self.running[-1]
        self._retire(sequence)
        sequence.generation.stats.preemptions += 1
        self.waiting.appendleft(sequence.generation)

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.release()
        self._slots.append(sequence.slot)

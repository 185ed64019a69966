"""Scheduling the trials of requests that may have crashed a rank. `blame.py` judges them.

After a restart, a `Canary` first shows that the new ranks work. Then the suspects return one at a
time, each for its prefill and a round or so, while those that are cleared decode on. A suspect that
has been in two lost steps, or in one that raised, is tried in steps without other requests.
"""

import random
from collections.abc import Mapping

from dist_specdec.driver.blame import Attempt, Case, Inquiry, Place
from dist_specdec.driver.canary import Canary
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.scheduler import Scheduler, lacks_mask
from dist_specdec.driver.variant import Variant
from dist_specdec.protocol import Step, StepResult

_CONTROL_STEPS = 2  # that new ranks must finish before any trial: a prefill and a round
# Whatever kills ranks from outside may do so soon after each restart. So before a retrial they must
# outlast their predecessors, up to so many steps, and work for a random time in this range.
_MOST_CONTROL_STEPS = 64
_RETRIAL_DELAY_S = 0.3, 0.9
_TURN_S = 0.2  # the longest that cleared requests wait for trials from which they are kept
_MOST_STRUCK = 3  # suspects with strikes at a time: each costs a restart, so others await a verdict


class Isolation:
    """What the driver's loop asks for steps. With nothing suspect, they are the scheduler's own."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._canary: Canary | None = None
        self._step: Step | None = None  # that the ranks are running
        self._accused: Generation | None = None  # for whose trial it was scheduled
        self._steps = 0  # that these ranks have finished
        self._seconds = 0.0  # that those took
        self._retrial_steps = _CONTROL_STEPS
        self._retrial_seconds = 0.0
        self._others_waited_s = 0.0
        self._turn = 0  # the place in the batch from which the next limited step is filled

    def schedule(self, variant: Variant) -> Step | None:
        """The next step, or None if no request is open. One without work is not to be sent."""
        scheduler = variant.scheduler
        self._accused = None
        if self._canary or self._inquiry.is_open:
            step = self._schedule_with_care(variant)
        else:
            step = scheduler.schedule() if scheduler.busy else None
        self._step = step if step and step.work else None
        return step

    def complete(self, scheduler: Scheduler, result: StepResult, wall: float) -> None:
        """Have the scheduler take in the step's result, which is evidence too."""
        assert self._step
        attempt = self._attempt(scheduler, self._step) if self._inquiry.is_open else None
        scheduler.complete(self._step, result, wall)
        self._step = None
        self._steps += 1
        self._seconds += wall
        if attempt:
            if attempt.on_trial and len(attempt.places) == 1:
                self._others_waited_s += wall
            self._inquiry.note_success(attempt)

    def note_loss(self, scheduler: Scheduler) -> Attempt | None:
        """Begin again for new ranks. Returns the step that was lost, if there was one."""
        attempt = None
        if self._step:
            attempt = self._attempt(scheduler, self._step)
            self._retrial_steps = min(self._steps + _CONTROL_STEPS, _MOST_CONTROL_STEPS)
        self._retrial_seconds = random.SystemRandom().uniform(*_RETRIAL_DELAY_S)
        self._step = None
        self._steps = 0
        self._seconds = 0.0
        self._end_canary()
        return attempt

    def running(self, scheduler: Scheduler) -> list[Generation]:
        """The clients' requests that hold a slot. Any thread may ask."""
        own = self._own
        return [each.generation for each in scheduler.running[:] if each.generation is not own]

    @property
    def _own(self) -> Generation | None:
        canary = self._canary
        return canary.generation if canary else None

    def _schedule_with_care(self, variant: Variant) -> Step | None:
        """Choose who may run: a suspect beside the others, the others alone, or it without them."""
        scheduler = variant.scheduler
        suspects = self._inquiry.suspects()
        if not suspects:
            self._end_canary()
            if not scheduler.busy:
                return None
        running = self.running(scheduler)
        others = [each for each in running if each not in suspects]
        accused = self._accused = self._next_accused(suspects, running)
        if accused is None:
            return scheduler.schedule(self._between_trials(variant, suspects, others))
        if others and not (suspects[accused].apart or self._inquiry.step_limit):
            self._end_canary()
            return scheduler.schedule([*others, accused])
        if others and (self._others_waited_s >= _TURN_S or lacks_mask(accused)):
            self._others_waited_s = 0.0
            return scheduler.schedule(self._within_limit(others))
        return self._schedule_apart(variant, accused, suspects[accused])

    def _next_accused(
        self, suspects: Mapping[Generation, Case], running: list[Generation]
    ) -> Generation | None:
        """The suspect whose trial has begun, or else the next whose trial may."""
        if begun := [each for each in running if each in suspects]:
            return begun[0]
        struck = [each for each, case in suspects.items() if case.strikes]
        struck.sort(key=lambda each: suspects[each].strikes, reverse=True)
        prompts = [each.prompt for each in struck]  # one verdict may do for all copies of a request
        untried = [each for each in suspects if each.prompt not in prompts]
        # Most of the untried are innocent, so they go first.
        order = untried + struck if len(struck) < _MOST_STRUCK else struck
        due = [
            each
            for each in order
            if self._is_due(suspects[each])
            and not (running and self._inquiry.may_wait(suspects[each]))
        ]
        return min(due, key=lacks_mask, default=None)

    def _is_due(self, case: Case) -> bool:
        if not case.strikes:
            return self._steps >= _CONTROL_STEPS
        return self._steps >= self._retrial_steps and self._seconds >= self._retrial_seconds

    def _between_trials(
        self, variant: Variant, suspects: Mapping[Generation, Case], others: list[Generation]
    ) -> list[Generation] | None:
        """Who runs while no trial is due: all but the suspects, or else the canary. None is all."""
        if not (suspects or self._inquiry.step_limit):
            return None
        queue = variant.scheduler.waiting
        queued = [each for each in queue if each not in suspects and each is not self._own]
        trusted = [*others, *queued][: variant.plan.options.max_batch]
        if suspects and not (trusted and self._steps >= _CONTROL_STEPS):
            return [self._start_canary(variant, next(iter(suspects)))]
        self._end_canary()
        return self._within_limit(trusted)

    def _schedule_apart(self, variant: Variant, accused: Generation, case: Case) -> Step:
        """A step of a trial without other requests. If there is no room, it makes some."""
        scheduler = variant.scheduler
        allowed = [accused]
        if case.in_batch:
            allowed.append(self._start_canary(variant, accused))
        else:
            self._end_canary()
        could_run = not lacks_mask(accused)
        step = scheduler.schedule(allowed)
        is_left_out = not (accused.finished or accused in self._attempt(scheduler, step).places)
        if could_run and is_left_out and not scheduler.preempt_one(sparing=allowed):
            case.in_batch = False  # it needs the canary's slot or pages too
        return step

    def _within_limit(self, batch: list[Generation]) -> list[Generation]:
        """All of `batch`, or those whose turn it is if steps are limited."""
        if not (limit := self._inquiry.step_limit):
            return batch
        first = self._turn % len(batch)
        self._turn = first + limit
        return [*batch[first:], *batch[:first]][:limit]

    def _attempt(self, scheduler: Scheduler, step: Step) -> Attempt:
        by_slot = {sequence.slot: sequence for sequence in scheduler.running}
        places = {}
        for work in step.work:
            sequence = by_slot[work.slot]
            if sequence.generation is not self._own:
                reach = work.end + max(work.chain, len(work.given))
                places[sequence.generation] = Place(work.start, reach, sequence.decoding)
        on_trial = self._accused if self._accused in places else None
        return Attempt(places, len(step.work) > 1, on_trial)

    def _start_canary(self, variant: Variant, suspect: Generation) -> Generation:
        if self._canary is None or self._canary.generation.finished:
            self._canary = Canary(variant, suspect)
        return self._canary.generation

    def _end_canary(self) -> None:
        if self._canary:
            self._canary.end()
            self._canary = None

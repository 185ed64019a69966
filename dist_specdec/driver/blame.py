"""Judging whether a request is what crashes the ranks. `isolation.py` runs the trials.

Every request in a lost step is a suspect. After the restart, one suspect at a time goes on trial:
it runs until it is past the rows at which the step was lost, and is then cleared. A loss in its
trial is a strike against it. It is convicted only by a loss that it shares with no other request:

- at once, if a rank raised both then and the time before;
- else after several strikes at the same rows, since a rank can be killed from outside at any time.

If cleared requests crash the ranks again as soon as they are together, none of them is to blame.
They then take turns in smaller steps until they have finished.

A suspect that is cancelled and sent again keeps its case. `docs/recovery.md` follows the count of
restarts through one inquiry, loss by loss.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_specdec.driver.crashers import is_same_request
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.restarts import RestartBudget

log = logging.getLogger(__name__)

_LEAST_STRIKES = 2  # with the first loss, that is the default `max_restarts`
_MOST_STRIKES = 6
_MOST_EXCUSED = 6  # losses at a time, so a crash loop ends however many requests are suspect
_WATCHED_STEPS = 8  # after a request is cleared, a loss within so many is a relapse
_LEAD_ROWS = 64  # a retry begins anew, and its trial only so far before the lost rows
_DEPARTED_KEPT = 128  # suspects that left untried: a few full batches


class Place(NamedTuple):
    """Where a request stood in a step."""

    start: int  # the first row that the target read
    reach: int  # the end of those rows, with the deepest draft
    decoding: bool  # it was a round, which runs other code than a prefill of the same rows

    def meets(self, earlier: "Place") -> bool:
        """Whether it is at the same rows, or at the very next."""
        return self.start <= earlier.reach and self.reach > earlier.start


class Attempt(NamedTuple):
    """A step, as evidence."""

    places: Mapping[Generation, Place]  # of the clients' requests in it
    is_batch: bool  # it had several sequences, of which one may be the driver's own
    on_trial: Generation | None


@dataclass
class Case:
    """What is known against one request."""

    place: Place  # in the last step that was lost with it
    reach: int = 0  # the furthest in any such step
    decoding: bool = False  # one of those was a round
    losses: set[int] = field(default_factory=set)  # their numbers, unless they were refunded
    strikes: int = 0
    raised: bool = False  # the last was lost to an exception
    in_batch: bool = False  # and had other sequences, so its trial must have one too
    apart: bool = False  # its trial is kept from other requests, or else it joins the cleared ones
    cleared: bool = False


class Inquiry:
    """The evidence about lost steps, and what it means for the restarts that are left.

    A conviction refunds its request's losses but one. That one is held until another request does
    better, so an engine in which every request crashes still runs out of restarts.
    """

    def __init__(self, budget: RestartBudget) -> None:
        self._budget = budget
        self._cases: dict[Generation, Case] = {}
        self._departed: deque[tuple[Generation, Case]] = deque(maxlen=_DEPARTED_KEPT)
        self._calm_steps = 0  # since a request was last cleared
        self._relapses = 0
        self.step_limit: int | None = None  # the most requests in a step, while a crowd is open
        self._crowd: list[Generation] = []  # requests that crash the ranks only together
        self._halvings = 0  # of `step_limit`
        self._held = 0  # charges for convictions
        self._convicts_output = 0  # the most tokens that one of those requests had emitted

    @property
    def is_open(self) -> bool:
        """Whether steps must be shown to `note_success`."""
        return bool(self._cases or self._held)

    @property
    def excused(self) -> int:
        """The charged losses that a verdict may soon refund, and that do not count until then.

        Those are each suspect's strikes and the loss before them, but for one loss in all,
        and the losses that halved a crowd's steps.
        """
        struck = [case for case in self.uncleared().values() if case.strikes]
        pending = min(sum(case.strikes + 1 for case in struck), len(_losses_in(struck)))
        return min(self._halvings + max(0, pending - 1), _MOST_EXCUSED)

    def suspects(self) -> dict[Generation, Case]:
        """The uncleared requests that may run only on trial: all but retries with far to go."""
        return {
            each: case
            for each, case in self.uncleared().items()
            if len(each.tokens) + _LEAD_ROWS >= case.place.start
        }

    def uncleared(self) -> dict[Generation, Case]:
        """The open requests that have yet to be cleared, oldest first."""
        cases = self._cases.items()
        return {each: case for each, case in cases if not (case.cleared or each.finished)}

    def may_wait(self, case: Case) -> bool:
        """Whether a trial is better put off until other requests have redeemed the held charges.

        Several convictions in a row would use up the restarts, though the engine is sound.
        """
        is_last_chance = self._held >= self._budget.max_restarts - 1
        return self._held > 0 and (case.strikes > 0 or is_last_chance)

    def note_success(self, attempt: Attempt) -> None:
        """Take in a step that the ranks finished, once its tokens have been emitted."""
        self._calm_steps += 1
        if attempt.on_trial:
            case, place = self._cases[attempt.on_trial], attempt.places[attempt.on_trial]
            is_past = place.reach >= case.reach and (place.decoding or not case.decoding)
            if is_past or attempt.on_trial.finished:
                case.cleared = True
                case.strikes = 0
                self._calm_steps = 0
        if self._held and any(map(self._outdoes_convicts, attempt.places)):
            self._budget.refund(self._held)
            self._held = self._convicts_output = 0
        if self._crowd and all(each.finished for each in self._crowd):
            self._budget.refund(self._close_cases(self._crowd))
        if self._calm_steps >= _WATCHED_STEPS and not (self._crowd or self.uncleared()):
            self._drop_finished()
            self._cases = {}
            self._relapses = 0

    def judge(
        self, attempt: Attempt, raised: bool, known: Collection[Generation]
    ) -> Collection[Generation]:
        """Take in a lost step that has just been charged. Returns the requests that it convicts.

        Those in it that are `known` to have crashed a rank before need no trial.
        """
        self._drop_finished()
        accused = attempt.on_trial
        is_proven = bool(accused and not known and self._strike(accused, attempt, raised))
        if len(attempt.places) > 1 and not (accused or known):
            self._check_for_relapse(attempt)
        guilty = [accused] if accused and is_proven else known
        for generation in guilty or attempt.places:
            self._suspect(generation, attempt, raised)
        if guilty:
            self._budget.refund(self._close_cases(guilty) - 1)
            self._held += 1
            self._convicts_output = max(self._convicts_output, *map(_emitted, guilty))
        elif accused and len(attempt.places) > 1:  # that did not tell them apart
            for case in self._cases.values():
                case.apart = True
        return guilty

    def recognise_retries(self, waiting: Collection[Generation]) -> None:
        """Give the case of each suspect that left untried to a request that repeats it, if any.

        A restart may outlast a client's patience, and its retry would otherwise start with no case.
        """
        self._drop_finished()
        if not self._budget.restarts.spent:  # their losses are all refunded or earned back
            self._departed.clear()
        for ended, case in list(self._departed):
            unsuspected = (each for each in waiting if each not in self._cases)
            if retry := next((each for each in unsuspected if is_same_request(each, ended)), None):
                self._departed.remove((ended, case))
                self._cases[retry] = case

    def refund_departed(self, was_convicted: Callable[[Generation], bool]) -> None:
        """Refund the losses of suspects that moved to another replica, and were convicted there."""
        guilty = [case for each, case in self._departed if case.losses and was_convicted(each)]
        self._budget.refund(self._explain(guilty))

    def _drop_finished(self) -> None:
        for ended in [each for each in self._cases if each.finished and each not in self._crowd]:
            if not (case := self._cases.pop(ended)).cleared:
                self._departed.append((ended, case))

    def _strike(self, accused: Generation, attempt: Attempt, raised: bool) -> bool:
        """Count a loss against the request on trial. Returns whether that proves its guilt."""
        case = self._cases[accused]
        case.losses.add(self._budget.restarts.total)
        case.strikes = case.strikes + 1 if attempt.places[accused].meets(case.place) else 1
        is_enough = (raised and case.raised) or case.strikes >= self._strikes_needed()
        return is_enough and len(attempt.places) == 1

    def _strikes_needed(self) -> int:
        """The more ranks have been lost for other reasons, the likelier is a coincidence."""
        unexplained = self._budget.restarts.spent - self.excused
        affordable = min(self._budget.max_restarts - 1, _MOST_STRIKES)
        return max(_LEAST_STRIKES, min(_LEAST_STRIKES + unexplained, affordable))

    def _check_for_relapse(self, attempt: Attempt) -> None:
        """Halve the steps if cleared requests keep crashing the ranks once they are together."""
        members = [each for each in attempt.places if each in self._cases]
        if not (members and (self._crowd or self._calm_steps < _WATCHED_STEPS)):
            return
        self._relapses += 1
        if self._relapses + 1 >= self._strikes_needed():
            self._crowd = list({*self._crowd, *attempt.places})
            self.step_limit = (len(attempt.places) + 1) // 2
            self._halvings += 1
            log.warning(
                "%d requests crash a rank together and not alone; at most %d will share a step "
                "until they have finished",
                *(len(attempt.places), self.step_limit),
            )

    def _suspect(self, generation: Generation, attempt: Attempt, raised: bool) -> None:
        place = attempt.places[generation]
        is_repeat = generation in self._cases
        case = self._cases.setdefault(generation, Case(place))
        case.place = place
        case.reach = max(case.reach, place.reach)
        case.decoding |= place.decoding
        case.losses.add(self._budget.restarts.total)
        case.raised = raised
        case.in_batch = attempt.is_batch
        case.apart = raised or is_repeat or not attempt.is_batch or bool(self._crowd)
        case.cleared = False

    def _close_cases(self, culprits: Collection[Generation]) -> int:
        """Put their losses down to these requests, and end any limit. Returns how many they had."""
        self._crowd = []
        self.step_limit = None
        self._halvings = self._relapses = 0
        return self._explain([self._cases.pop(each) for each in culprits])

    def _explain(self, guilty: list[Case]) -> int:
        """Count these cases' losses, and take them from all cases so as to refund each once."""
        losses = _losses_in(guilty)
        for case in [*self._cases.values(), *(case for _, case in self._departed)]:
            case.losses -= losses
        return len(losses)

    def _outdoes_convicts(self, generation: Generation) -> bool:
        return generation.finished or _emitted(generation) > self._convicts_output + _WATCHED_STEPS


def _losses_in(cases: Iterable[Case]) -> set[int]:
    return {loss for case in cases for loss in case.losses}


def _emitted(generation: Generation) -> int:
    return len(generation.tokens) - generation.prompt_len

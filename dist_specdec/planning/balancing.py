"""Load balancing for one layer's experts: which to copy, and how to share their rows.

Every rank runs this on the same counts and acts on the answer without conferring. So it uses
integers alone, which come out the same on any host.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from dist_specdec.config.expert_placement import Copy, ExpertPlacement

_DECAY = Fraction(3, 4)  # what is left of a count when the next comes: about four of them matter
# A layer is left alone while its busiest group is no further over the mean. Counts are that noisy.
TOLERANCE = Fraction(5, 100)
# A copy must narrow the groups' spread by this share of their mean, and by the second share of the
# work of any that it displaces. Or experts that are about equally busy would take turns for ever.
_LEAST_GAIN = Fraction(1, 100)
_INCUMBENCY = Fraction(1, 5)
# Planning takes time from a round, and what one call misses, a later one finds.
_SWEEPS = 3  # over the copied experts, in sharing out their tickets
_GROUPS_TRIED = 3  # of those with an empty slot, and of those without


class Change(NamedTuple):
    """A placement, and the copy that must be made before it can serve, if there is one."""

    placement: ExpertPlacement
    copy: Copy | None = None


def decayed(loads: Sequence[int], counts: Sequence[int]) -> list[int]:
    """Each expert's load: its newest count of rows, and a fading memory of the earlier ones."""
    kept, whole = _DECAY.as_integer_ratio()
    return [load * kept // whole + count for load, count in zip(loads, counts, strict=True)]


def rebalanced(placement: ExpertPlacement, loads: Sequence[int]) -> Change:
    """A better placement for experts with these loads, which has at most one new copy.

    Sharing the rows anew is free, so that is tried first. Call this again until it copies nothing.
    """
    work = _Work(placement, loads)
    copies = placement.copies
    if work.is_even(copies):
        return Change(placement)
    copies = work.levelled(copies)
    unmoved = Change(replace(placement, copies=copies))
    if work.is_even(copies):
        return unmoved
    best, to_beat = unmoved, work.spread(copies) - _LEAST_GAIN * work.mean
    for new, displaced in work.openings(copies):
        tried = work.levelled([*(copy for copy in copies if copy != displaced), new])
        handicap = _INCUMBENCY * (work.of(displaced) if displaced else 0)
        if (score := work.spread(tried) + handicap) < to_beat:
            best, to_beat = Change(replace(placement, copies=tried), tried[-1]), score
    return best


class _Work:
    """What each group would have to do under some copies, in an expert's load times its tickets."""

    def __init__(self, placement: ExpertPlacement, loads: Sequence[int]) -> None:
        self._placement = placement
        self._loads = loads
        self._without_copies = [0] * len(placement.spares)
        for home, load in zip(placement.homes, loads, strict=True):
            self._without_copies[home] += load * placement.tickets
        self.mean = sum(self._without_copies) // len(placement.spares)

    def of(self, copy: Copy) -> int:
        return self._loads[copy.expert] * copy.tickets

    def by_group(self, copies: Sequence[Copy]) -> list[int]:
        totals = list(self._without_copies)
        for copy in copies:
            totals[self._placement.homes[copy.expert]] -= self.of(copy)
            totals[copy.group] += self.of(copy)
        return totals

    def is_even(self, copies: Sequence[Copy]) -> bool:
        return max(self.by_group(copies)) <= (1 + TOLERANCE) * self.mean

    def spread(self, copies: Sequence[Copy]) -> int:
        """The distance from equal work. Unlike the maximum, it falls when one of a tie is eased."""
        return math.isqrt(sum((total - self.mean) ** 2 for total in self.by_group(copies)))

    def levelled(self, copies: Sequence[Copy]) -> tuple[Copy, ...]:
        """The same copies, with each expert's tickets dealt to the least busy of its holders."""
        placement, totals = self._placement, self.by_group(copies)
        held: defaultdict[int, dict[int, int]] = defaultdict(dict)  # tickets by expert and group
        for copy in reversed(copies):  # the newest has the most to change
            held[copy.expert][copy.group] = copy.tickets
        for expert, tickets in held.items():
            tickets[placement.homes[expert]] = placement.tickets - sum(tickets.values())
        for expert in [*held] * _SWEEPS:
            if load := self._loads[expert]:
                others = {group: totals[group] - load * n for group, n in held[expert].items()}
                held[expert] = _poured(placement.tickets, load, others)
                for group, count in held[expert].items():
                    totals[group] = others[group] + load * count
        return tuple(copy._replace(tickets=held[copy.expert][copy.group]) for copy in copies)

    def openings(self, copies: Sequence[Copy]) -> list[tuple[Copy, Copy | None]]:
        """Ways to ease the busiest group: each a new copy, and any that it would displace.

        It is of that group's busiest expert. It takes an empty slot of one of the least busy
        groups, or displaces the copy that does the least there.
        """
        placement, totals = self._placement, self.by_group(copies)
        busiest = totals.index(max(totals))
        served = replace(placement, copies=tuple(copies)).served_by(busiest)
        experts = sorted(
            (expert for expert in served if expert in placement.copyable),
            key=lambda expert: -self._loads[expert] * len(served[expert]),
        )
        into_empty: list[tuple[Copy, Copy | None]] = []
        displacing: list[tuple[Copy, Copy | None]] = []
        for group in sorted(range(len(totals)), key=totals.__getitem__):
            there = [copy for copy in copies if copy.group == group]
            copied = {copy.expert for copy in there}
            new = next(
                (e for e in experts if placement.homes[e] != group and e not in copied), None
            )
            if new is None or group == busiest:
                continue
            if len(there) < placement.spares[group]:
                into_empty.append((Copy(new, group, len(there)), None))
            elif there:
                idlest = min(there, key=self.of)
                displacing.append((Copy(new, group, idlest.spare), idlest))
        return into_empty[:_GROUPS_TRIED] + displacing[:_GROUPS_TRIED]


def _poured(tickets: int, load: int, others: dict[int, int]) -> dict[int, int]:
    """Deal an expert's tickets to groups with so much other work, to leave them most level."""
    dealt = {}
    left = sorted(others, key=others.__getitem__)
    while left:
        level = (sum(others[group] for group in left) + load * tickets) // len(left)
        busiest = left.pop()
        dealt[busiest] = max(0, level - others[busiest]) // load
        tickets -= dealt[busiest]
    return dealt

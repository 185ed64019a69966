"""Which groups of ranks hold each of a layer's experts, and which of its rows each one serves."""

from dataclasses import dataclass
from typing import NamedTuple


class Copy(NamedTuple):
    """An expert in a spare slot, outside its home group."""

    expert: int
    group: int
    spare: int  # which of that group's spare slots
    tickets: int = 0  # how many of the expert's tickets it serves


@dataclass(frozen=True)
class ExpertPlacement:
    """One layer's experts: their homes, which never change, and their copies, which do.

    Each row has one of so many `tickets` (see `kernels/experts.py`). An expert's copies serve the
    first ones in turn, and its home serves the rest. All ranks have the same placement.
    """

    homes: tuple[int, ...]  # by expert: the group that read it from the checkpoint
    spares: tuple[int, ...]  # by group: the number of its spare slots
    copyable: frozenset[int]  # the experts that are stored as the spare slots need
    tickets: int
    copies: tuple[Copy, ...] = ()

    def served_by(self, group: int) -> dict[int, range]:
        """The tickets that a group serves, of each expert that it holds."""
        served = {}
        taken = [0] * len(self.homes)
        for copy in self.copies:
            start = taken[copy.expert]
            taken[copy.expert] += copy.tickets
            if copy.group == group:
                served[copy.expert] = range(start, start + copy.tickets)
        for expert, home in enumerate(self.homes):
            if home == group:
                served[expert] = range(taken[expert], self.tickets)
        return served

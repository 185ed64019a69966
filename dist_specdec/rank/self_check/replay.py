"""The check of CUDA graphs: a replay on changed inputs must give what an eager run gives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.kernels.interface import Kernels, Program
from dist_specdec.parallel.group import Group
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.rank.self_check.arithmetic import require_alike
from dist_specdec.rank.self_check.stand_in import LoadedStandIn, StandIn
from dist_specdec.rank.self_check.verdicts import require_same

_DECODING_ROWS = 4
_REPLAYS = 3  # so that one follows another, on each of peer memory's banks


class _Trial(NamedTuple):
    """A program, what refills its inputs from a seed, and what compares two of its results."""

    program: Program
    refill: Callable[[int], object]
    compare: Callable[[Sequence[Tensor], Sequence[Tensor], str], None]


class ReplayCheck:
    """Captures each group's collectives, and each stand-in's decoding and prefill.

    It has three stages, after each of which the ranks must agree: one that could not capture would
    leave the others waiting in a replay.
    """

    def __init__(
        self,
        stand_ins: Sequence[StandIn],
        groups: Sequence[Group],
        kernels: Kernels,
        pool: GraphPool,
    ) -> None:
        self._stand_ins = stand_ins
        self._groups = groups
        self._kernels = kernels
        self._pool = pool
        self._trials: list[_Trial] = []
        self._replays: list[Program] = []

    def warm_up(self) -> None:
        self._trials += map(self._exchanges, self._groups)
        for stand_in in self._stand_ins:
            model = LoadedStandIn(stand_in, self._kernels)
            for rows in model.rows, min(_DECODING_ROWS, model.rows):
                self._trials.append(_passes(stand_in, model, rows))
        for trial in self._trials:
            trial.program()

    def capture(self) -> None:
        self._replays += [self._pool.capture(trial.program) for trial in self._trials]

    def replay(self) -> None:
        results = []
        for trial, replay in zip(self._trials, self._replays, strict=True):
            for seed in range(1, _REPLAYS + 1):
                trial.refill(seed)
                replayed = [output.clone() for output in replay()]
                results.append((trial, replayed, trial.program()))
        for trial, replayed, eager in results:
            trial.compare(replayed, eager, "a replay's result differs from an eager run's")

    def _exchanges(self, group: Group) -> _Trial:
        kernels = self._kernels
        x = torch.zeros(1, 16, device=kernels.device)

        def program() -> tuple[Tensor, ...]:
            gathered = kernels.all_gather(kernels.add(x, x), group)
            return gathered, kernels.broadcast(kernels.add(x, x), group, group.size - 1)

        return _Trial(program, lambda seed: x.fill_(seed * group.size + group.rank), require_same)


def _passes(stand_in: StandIn, model: LoadedStandIn, rows: int) -> _Trial:
    batch = model.batch(model.all_tokens, range(rows))

    def refill(seed: int) -> None:
        batch.data.copy_(model.batch(model.all_tokens, range(rows), seed % 2, seed).data)

    return _Trial(partial(model.forward, batch), refill, partial(require_alike, stand_in))

"""Recording and replaying a rank's work, as CUDA graphs or as lists of native calls.

A round of decoding is recorded whole. Any other step, such as one with a prefill or a grammar, runs
the same program from Python, and replays only the models' passes within it.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from dist_specdec.cache.layout import Padding
from dist_specdec.config.caches import padding_slot
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import Kernels, Pass, Program
from dist_specdec.kernels.native.calls import MAX_REPLAYED_ROWS
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Step
from dist_specdec.rank.graphs import GraphPool, PassGraphs
from dist_specdec.rank.round import Round, RoundTables
from dist_specdec.rank.tables import DeviceTables, flatten, uploaded

# Beyond this, a round is long enough to hide its launches.
MOST_CAPTURED_NODES = 512
# A round whose chains are very unequal is not padded to over so many times its rows,
_MOST_PADDING = 2
_FREE_ROWS = 64  # unless it stays within these, which a GPU multiplies as fast as one
# Unpadded, a batch's rounds come in many sizes, and a recording costs what dozens of replays save.
# So a size must first recur this often, for each sequence after the first.
RECURRENCES = 8
# Once no more recordings may be kept, a size that recurs this often replaces the longest idle.
RECURRENCES_TO_REPLACE = 32
_MOST_COUNTED_SIZES = 4096


class Recorder:
    """One rank's recorder of passes, which stands aside while a whole round is being recorded."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self.pool = GraphPool(device)
        self.spare_slot = padding_slot(options.max_batch)
        self._in_round = False

    def of_passes(self, kernels: Kernels, group: Group, most_rows: int) -> Callable[[Pass], Pass]:
        """A `Shard.recorder`. On a GPU, it captures passes of up to `most_rows`."""

        def replayable(run: Pass) -> Pass:
            replay: Pass
            if kernels.capturable:
                replay = PassGraphs(run, self.pool, self.spare_slot, most_rows)
            else:
                replay = kernels.replayable(run, group)
            return lambda *inputs: run(*inputs) if self._in_round else replay(*inputs)

        return replayable

    @contextmanager
    def in_round(self) -> Iterator[None]:
        """Make passes issue their kernels, to become part of the round's recording."""
        self._in_round = True
        try:
            yield
        finally:
            self._in_round = False


def padded_sequences(count: int, most: int) -> int:
    """The sequences that a round is padded to: 1, 2, 3, 4, 6, 8, 12, 16 and so on, up to `most`."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return min(-(-count // step) * step, most)


class RecordedRounds(ABC):
    """A `Round`, recorded once for each size of its tables. A subclass says when, and how."""

    most_recordings: ClassVar[int]

    def __init__(self, round_: Round, recorder: Recorder) -> None:
        self._round = round_
        self._recorder = recorder
        # By size, the longest idle first.
        self._recordings: dict[Hashable, tuple[DeviceTables[RoundTables], Program]] = {}
        self._seen: Counter[Hashable] = Counter()  # sizes that are not recorded

    @abstractmethod
    def suits(self, step: Step) -> bool:
        """Whether a round of decoding is of a size that may be recorded."""

    def padding(self, sequences: int) -> Padding | None:
        """How to pad a round of so many sequences, if at all."""
        return None

    def __call__(self, tables: RoundTables, sequences: int) -> tuple[Tensor, float]:
        """Run a round. Returns its result, and any seconds that recording it took."""
        device = self._round.kernels.device
        size, tensors = flatten(tables)
        if size in self._recordings:
            room, replay = self._recordings[size] = self._recordings.pop(size)
            room.fill(tensors)
            with self._recorder.in_round():  # for what stands in for a graph off a GPU
                return replay()[0], 0.0
        if not self._make_room(size, sequences):
            return self._round(uploaded(tables, device)), 0.0
        room = DeviceTables(tables, device)
        room.fill(tensors)
        with self._recorder.in_round():
            report, replay, seconds = self._run_and_record(lambda: (self._round(room.tables),))
        self._recordings[size] = room, replay
        return report, seconds

    def _make_room(self, size: Hashable, sequences: int) -> bool:
        """Count a size that has just come up. If it is now to be recorded, say so and make room."""
        if len(self._seen) == _MOST_COUNTED_SIZES:
            self._seen.clear()
        self._seen[size] += 1
        is_full = len(self._recordings) >= self.most_recordings
        if self._seen[size] <= max(self._recurrences(sequences), RECURRENCES_TO_REPLACE * is_full):
            return False
        del self._seen[size]
        if is_full:
            del self._recordings[next(iter(self._recordings))]
        return True

    def _recurrences(self, sequences: int) -> int:
        """How often a size of so many sequences runs unrecorded first, while there is room."""
        return 0

    @abstractmethod
    def _run_and_record(self, program: Program) -> tuple[Tensor, Program, float]:
        """Its result, its replay and the recording's seconds. It tallies, so it runs only once."""


class CapturedRounds(RecordedRounds):
    """Rounds as CUDA graphs, padded to a few sizes.

    NCCL needs all ranks to capture and replay together. They do, because the size of a rank's
    padded tables follows from, and includes, figures that all of them have.
    """

    most_recordings = 128  # each takes some of the GPU's memory

    def __init__(self, round_: Round, recorder: Recorder, plan: Plan) -> None:
        super().__init__(round_, recorder)
        self._max_batch = plan.options.max_batch
        self._most_nodes = min(MOST_CAPTURED_NODES, plan.most_nodes)  # padding included

    def suits(self, step: Step) -> bool:
        padded = padded_sequences(len(step.work), self._max_batch) * step.rows_each
        return padded <= min(self._most_nodes, max(_FREE_ROWS, _MOST_PADDING * step.rows))

    def padding(self, sequences: int) -> Padding:
        return Padding(padded_sequences(sequences, self._max_batch), self._recorder.spare_slot)

    def _run_and_record(self, program: Program) -> tuple[Tensor, Program, float]:
        (report,) = program()
        began = time.perf_counter()
        return report, self._recorder.pool.capture(program), time.perf_counter() - began


class NativeRounds(RecordedRounds):
    """Rounds as lists of calls into C. A CPU pays for every row, so they are not padded."""

    most_recordings = 512

    def __init__(
        self, round_: Round, recorder: Recorder, record: Callable[[Program], Program]
    ) -> None:
        super().__init__(round_, recorder)
        self._record = record

    def suits(self, step: Step) -> bool:
        return step.rows <= MAX_REPLAYED_ROWS

    def _recurrences(self, sequences: int) -> int:
        return RECURRENCES * (sequences - 1)

    def _run_and_record(self, program: Program) -> tuple[Tensor, Program, float]:
        began = time.perf_counter()
        replay = self._record(program)
        seconds = time.perf_counter() - began
        return replay()[0], replay, seconds

"""Recording and replaying a rank's work, as CUDA graphs or as lists of native calls.

A round of decoding is recorded whole. Any other step, such as one with a prefill or a grammar, runs
the same program from Python, and replays only the models' passes within it.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dist_specdec.cache.layout import Padding
from dist_specdec.config.options import Options
from dist_specdec.kernels.interface import Kernels, Pass, Program
from dist_specdec.kernels.native.calls import MAX_REPLAYED_ROWS
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import Step
from dist_specdec.rank.graphs import GraphPool, PassGraphs
from dist_specdec.rank.round import Round, RoundTables
from dist_specdec.rank.tables import DeviceTables, flatten

# Beyond this, a graph's logits take much memory, and a round is long enough to hide its launches.
_MOST_CAPTURED_NODES = 512
# A round whose chains are very unequal is not padded to over so many times its rows,
_MOST_PADDING = 2
_FREE_ROWS = 64  # unless it stays within these, which a GPU multiplies as fast as one
# Unpadded, a batch's rounds come in many sizes, and a recording costs what dozens of replays save.
# So a size must first recur this often, for each sequence after the first.
RECURRENCES = 8
_MOST_COUNTED_SIZES = 4096


class Recorder:
    """One rank's recorder of passes, which stands aside while a whole round is being recorded."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self.pool = GraphPool(device)
        self.spare_slot = options.max_batch + 1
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


class RecordedRounds:
    """A `Round`, recorded once for each size of its tables."""

    def __init__(self, round_: Round, recorder: Recorder, world: Group, max_batch: int) -> None:
        self._round = round_
        self._recorder = recorder
        self._max_batch = max_batch
        self.pads = round_.kernels.capturable
        self._record_natively = round_.kernels.recorder(world)
        self._recordings: dict[Hashable, tuple[DeviceTables[RoundTables], Program]] = {}
        self._seen: Counter[Hashable] = Counter()  # sizes that are not yet recorded

    def suits(self, step: Step) -> bool:
        """Whether a step is a whole round of decoding, of a size worth recording."""
        if not step.verifies:
            return False
        if any(w.end - w.start > 1 or not w.samples or w.masks for w in step.work):
            return False
        rows = sum(work.rows for work in step.work)
        if not self.pads:
            return rows <= MAX_REPLAYED_ROWS
        sequences = padded_sequences(len(step.work), self._max_batch)
        drafts = max(work.drafts for work in step.work)
        is_wasteful = sequences * (1 + drafts) > max(_FREE_ROWS, _MOST_PADDING * rows)
        return self.holds(sequences, drafts) and not is_wasteful

    def holds(self, sequences: int, drafts: int) -> bool:
        """Whether a graph may have so many sequences, with so many drafts each."""
        return sequences * (1 + drafts) <= _MOST_CAPTURED_NODES

    def padding(self, sequences: int) -> Padding | None:
        """How to pad a round of so many sequences. A CPU pays for every row, so it pads nothing."""
        if not self.pads:
            return None
        return Padding(padded_sequences(sequences, self._max_batch), self._recorder.spare_slot)

    def __call__(self, tables: RoundTables, sequences: int) -> tuple[Tensor, float]:
        """Run a round. Returns its result, and any seconds that recording it took."""
        size, tensors = flatten(tables)
        if size not in self._recordings and not (self.pads or self._has_recurred(size, sequences)):
            return self._round(tables), 0.0
        with self._recorder.in_round():
            if size not in self._recordings:
                return self._record(size, tables, tensors)
            room, replay = self._recordings[size]
            room.fill(tensors)
            return replay()[0], 0.0

    def _has_recurred(self, size: Hashable, sequences: int) -> bool:
        """Count one more round of this size, and say whether it is now worth recording."""
        if len(self._seen) == _MOST_COUNTED_SIZES:
            self._seen.clear()
        self._seen[size] += 1
        return self._seen[size] > RECURRENCES * (sequences - 1)

    def _record(
        self, size: Hashable, tables: RoundTables, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, float]:
        """Record a round, and run it exactly once, since it adds to the tallies."""
        room = DeviceTables(tables, self._round.kernels.device)
        room.fill(tensors)

        def program() -> tuple[Tensor, ...]:
            return (self._round(room.tables),)

        if self._record_natively and not self.pads:
            replay, seconds = _timed(self._record_natively, program)
            (report,) = replay()
        else:
            (report,) = program()
            replay, seconds = _timed(self._recorder.pool.capture, program)
        self._recordings[size] = room, replay
        return report, seconds


def _timed(record: Callable[[Program], Program], program: Program) -> tuple[Program, float]:
    began = time.perf_counter()
    return record(program), time.perf_counter() - began

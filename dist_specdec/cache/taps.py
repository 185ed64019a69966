"""The target's hidden states (taps), kept until a drafter that may lag has read them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.layout import SKIP, Layout, Span
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import TAP_ROWS
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import Work


class TapWrites(NamedTuple):
    """Where the taps of one pass of the target go."""

    rows: Tensor | None  # [the pass's rows]: each one's row of the ring, or `SKIP`
    # In a pass with trees, nodes go by this instead: the ring's rows for each accepted path.
    path_rows: Tensor | None  # [sequences x (1 + MAX_CHAIN)]
    overflowing: list[tuple[Work, int]]  # work whose taps outgrow the ring, and its first row


class _Spill(NamedTuple):
    """Committed taps of one sequence, which had more waiting than its ring holds."""

    positions: range
    taps: Tensor


def overflows_ring(work: Work) -> bool:
    """Whether more taps than a ring holds will wait for the drafter after this work."""
    return work.drafting and _positions(work).stop - work.draft_end > TAP_ROWS


def _positions(work: Work) -> range:
    """The positions that a sequence's rows in the target's pass may have."""
    return range(work.start, work.end + min(work.drafts, MAX_CHAIN))


class TapBuffer:
    """Each sequence's taps, from the first row that the drafter has not read.

    A slot has a ring of its last `TAP_ROWS` positions, at a fixed address that a recorded round can
    use. Rejected drafts' rows are simply written over. Only a prefill has more rows waiting than
    that, and those are spilled to a tensor of their own.
    """

    def __init__(self, kernels: Kernels, slots: int, width: int) -> None:
        self._kernels = kernels
        self.ring = torch.empty(slots * TAP_ROWS, width, dtype=torch.float32, device=kernels.device)
        self._spills: dict[int, _Spill] = {}  # by slot

    def rows(self, spans: Sequence[Span]) -> list[int]:
        """The rows of `ring` that have these positions, which must be among the latest."""
        return [slot * TAP_ROWS + at % TAP_ROWS for slot, positions in spans for at in positions]

    def take(self, spans: Sequence[Span]) -> Tensor:
        """The taps at these positions, however old, end to end. This cannot be recorded."""
        parts = []
        for slot, positions in spans:
            spilled = 0
            if (spill := self._spills.get(slot)) and positions.start in spill.positions:
                parts.append(
                    spill.taps[positions.start - spill.positions.start :][: len(positions)]
                )
                spilled = len(parts[-1])
            rows = self.rows([Span(slot, positions[spilled:])])
            parts.append(self.ring[upload(rows, self.ring.device)])
        return torch.cat(parts)

    def prepare(self, layout: Layout) -> TapWrites:
        """Find a place for every row of the target's pass that the drafter will read.

        Call this once the drafter has taken what it reads in this step.
        """
        rows: list[int] = []
        path_rows: list[int] = []
        overflowing = []
        for work in layout.work:
            if work.slot in self._spills and not self._awaits_spill(work):
                del self._spills[work.slot]
            if overflows_ring(work):
                overflowing.append((work, len(rows)))
            positions = _positions(work)
            kept = positions[-TAP_ROWS:] if work.drafting else positions[:0]
            own = [SKIP] * (len(positions) - len(kept)) + self.rows([Span(work.slot, kept)])
            if layout.branches and work.samples:
                root = work.end - work.start - 1
                path_rows += own[root:] + [SKIP] * (1 + MAX_CHAIN - len(own[root:]))
                own = own[:root] + [SKIP] * (1 + work.drafts)
            rows += own
        return TapWrites(
            rows=None if layout.searches else layout.table(rows, layout.nodes_each, SKIP),
            path_rows=layout.table(path_rows, 1 + MAX_CHAIN, SKIP) if layout.branches else None,
            overflowing=overflowing,
        )

    def put(self, writes: TapWrites, taps: Tensor, paths: Tensor | None) -> None:
        """Keep the pass's `taps`, `[rows, width]`: of any trees, those on the accepted `paths`.

        With nothing overflowing, it can be recorded.
        """
        for work, first_row in writes.overflowing:
            positions = range(work.draft_end, work.end)  # all that wait, but for drafts
            earlier = self.take([Span(work.slot, range(work.draft_end, work.start))])
            fresh = taps[first_row:][: work.end - work.start]
            self._spills[work.slot] = _Spill(positions, torch.cat([earlier, fresh]))
        if writes.rows is not None:
            self._kernels.copy_rows(self.ring, taps, target_rows=writes.rows)
        if paths is not None:
            self._kernels.copy_rows(self.ring, taps, writes.path_rows, paths.view(-1))

    def forget(self, slots: Sequence[int]) -> None:
        """Free the spills of sequences that have ended."""
        for slot in slots:
            self._spills.pop(slot, None)

    def _awaits_spill(self, work: Work) -> bool:
        """Whether the drafter has yet to read the slot's spill. A new sequence has no lag."""
        lags = work.drafting and work.draft_end < work.start
        return lags and work.draft_end in self._spills[work.slot].positions

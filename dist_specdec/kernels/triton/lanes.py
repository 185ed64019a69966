"""Lanes: how attention splits a row's keys among programs, as in flash-decoding.

Keys are cut into spans at fixed positions, and the spans dealt in turn to a fixed number of lanes.
An attention kernel runs a softmax along each lane, and `_merge_lanes` then merges a row's lanes.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.triton.launching import Launch, blocks, dot_width, power_of_two

# For the lanes' sums; more rows than fit are taken in turns. At TP 1, it holds 2,048 rows of
# gemma4-31B's sliding layers and 256 of its global ones.
SCRATCH_BYTES = 512 << 20
NO_WINDOW = 1 << 30
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a softmax over nothing is not a NaN
_MERGED_SUMS = 8192  # sums that one program merges
_MAX_MERGED_HEADS = 32  # the most (row, query head) pairs that those sums may belong to


class Lanes:
    """The scratch in which an attention kernel leaves its lanes, for a result like `y`.

    `y` is `[rows, heads x dim]`. There are `count` lanes, and a row has at most so many `keys`.
    """

    def __init__(
        self, y: Tensor, heads: int, count: int, span: int, keys: int, window: int = NO_WINDOW
    ) -> None:
        dim = y.shape[1] // heads
        self._rows = len(y)
        self._heads = heads
        self._window = window
        self.constants = {"DIM": dim, "SPAN": span, "LANES": count}
        self.used = min(count, blocks(keys, span))  # the others are past every key
        self._step = max(1, min(len(y), SCRATCH_BYTES // (4 * self.used * heads * dim)))
        # Each lane's weighted values; and its greatest score, and the sum of its weights.
        self.sums = y.new_empty(self._step * heads, self.used, dim, dtype=torch.float32)
        self.totals = self.sums.new_empty(self._step * heads, self.used, 2)

    def turns(self) -> Iterator[tuple[int, int]]:
        """The first row and the number of rows of each turn. One turn fits in the scratch."""
        for start in range(0, self._rows, self._step):
            yield start, min(self._step, self._rows - start)

    def merge(self, launch: Launch, y: Tensor, positions: Tensor, horizons: Tensor) -> None:
        """Finish a turn, whose rows of the result are `y`."""
        dim = self.constants["DIM"]
        all_lanes = power_of_two(self.constants["LANES"])
        columns = min(dot_width(dim), _MERGED_SUMS // all_lanes)
        merged = min(_MERGED_SUMS // (all_lanes * columns), _MAX_MERGED_HEADS)
        launch(
            _merge_lanes,
            (blocks(len(y) * self._heads, merged), blocks(dim, columns)),
            *(y, self.sums, self.totals, positions, horizons, len(y), self._heads, self.used),
            **self.constants,
            WINDOW=self._window,
            M=merged,
            L=all_lanes,
            D=columns,
            enable_fp_fusion=False,
        )


@triton.jit
def blocks_before(
    block: tl.tensor, lane: tl.tensor, RUN: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """How many of a lane's blocks come before `block`, when they are dealt `RUN` at a time."""
    last_deal = block % (RUN * LANES) - lane * RUN
    return block // (RUN * LANES) * RUN + tl.minimum(tl.maximum(last_deal, 0), RUN)


@triton.jit
def keys_of(
    block: tl.tensor, lane: tl.tensor, SPAN: tl.constexpr, LANES: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """The positions of the N keys in one of a lane's blocks, which are numbered from 0."""
    span = block // (SPAN // N) * LANES + lane
    return span * SPAN + block % (SPAN // N) * N + tl.arange(0, N)


@triton.jit
def weigh(
    scores: tl.tensor, seen: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, for those of a block's `[queries, keys]` that are `seen`.

    Returns the new peak and total, the keys' weights, and the factor on the values so far.
    """
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp(scores - higher[:, None])
    decay = tl.exp(peak - higher)
    return higher, total * decay + tl.sum(weights, 1), weights, decay


@triton.jit(do_not_specialize=["positions", "horizons", "rows", "heads", "used"])
def _merge_lanes(
    y: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    M: tl.constexpr,
    L: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Merge the lanes' partial softmaxes, for M (row, query head) pairs and D of their columns.

    It reads only the lanes that hold some of a row's own keys. The others may be unwritten. L is
    LANES padded.
    """
    entry = tl.program_id(0) * M + tl.arange(0, M)
    d = tl.program_id(1) * D + tl.arange(0, D)
    live = entry < rows * heads
    lane = tl.arange(0, L)[None, :]
    oldest = tl.maximum(tl.load(positions + entry // heads, live, 0) - WINDOW + 1, 0)[:, None]
    newest = tl.load(horizons + entry // heads, live, -1)[:, None]
    first_span = oldest // SPAN + (lane + LANES - oldest // SPAN % LANES) % LANES
    held = (lane < used) & (tl.maximum(first_span * SPAN, oldest) <= newest)
    part = entry[:, None] * used + lane
    peaks = tl.load(totals + 2 * part, held, NO_PEAK)
    weights = tl.exp(peaks - tl.max(peaks, 1)[:, None])
    total = tl.sum(weights * tl.load(totals + 2 * part + 1, held, 0.0), 1)
    wanted = held[:, :, None] & (d < DIM)[None, None, :]
    mixed = tl.load(sums + part[:, :, None] * DIM + d[None, None, :], wanted, 0.0)
    mixed = tl.sum(mixed * weights[:, :, None], 1) / tl.maximum(total, 1e-30)[:, None]
    tl.store(y + entry[:, None] * DIM + d[None, :], mixed, live[:, None] & (d < DIM)[None, :])

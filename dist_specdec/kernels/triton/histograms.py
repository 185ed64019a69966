"""A row's histograms of scores, which tell roughly where top-k and top-p cut it.

A token's gap is how far its score lies below the row's peak, and its mass is exp(-gap) in fixed
point. Masses are integers, so the order in which atomic additions land does not show.
"""

import triton
import triton.language as tl

from dist_specdec.kernels.triton.keys import LEAST_KEY, key_score
from dist_specdec.kernels.triton.nodes import (
    TEMPERATURE,
    TOP_K,
    TOP_P,
    read,
    row_node,
    settings_of,
    truncates,
)
from dist_specdec.kernels.triton.scoring import block_peaks

# A bin is a gap's exponent and 7 bits of its fraction, so any temperature spreads a row alike. The
# last bin starts at a gap of 64 or more: there a token has no mass, and no noise can make it win.
BINS = tl.constexpr(2048)
_BIN_SHIFT = tl.constexpr(23 - 7)
_FIRST_BIN_BITS = tl.constexpr(((127 + 6) << 7) - (BINS.value - 1))
_UNIT_MASS = tl.constexpr(2.0**40)  # the peak's; 2^23 of them fit an int64
UNLIMITED = tl.constexpr(2**63 - 1)
_TRIAL_BINS = tl.constexpr(64)  # where top-k may stop counting: four to each doubling of the gap

# A row's int64 histograms: each bin's count, each bin's mass, and then the length of the list.
MASSES = tl.constexpr(BINS.value)
LIST_LENGTH = tl.constexpr(2 * BINS.value)
HISTOGRAM_WORDS = tl.constexpr(2 * BINS.value + 16)  # rows start on cache lines


@triton.jit
def bin_of(gap: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """Without top-p a token with no mass may be a runner-up, so a cold row's bins reach further."""
    cooling = tl.minimum(read(settings + TEMPERATURE, tl.float32), 1.0)
    gap *= tl.where(read(settings + TOP_P, tl.float64) < 1, 1.0, cooling)
    bits = gap.to(tl.int32, bitcast=True) >> _BIN_SHIFT
    return tl.minimum(tl.maximum(bits - _FIRST_BIN_BITS, 0), BINS - 1)


@triton.jit
def mass_of(gap: tl.tensor) -> tl.tensor:
    return (tl.exp(-gap) * _UNIT_MASS).to(tl.int64)


@triton.jit
def needs_thresholds(settings: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Otherwise `score_blocks` has found the winner: an infinite peak wins whatever the noise."""
    return truncates(settings) & (tl.abs(peak) < float("inf"))


@triton.jit
def mass_allowed(settings: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Top-p keeps a token if the likelier ones have less than this together."""
    top_p = read(settings + TOP_P, tl.float64)
    allowed = tl.maximum(tl.ceil(top_p * total.to(tl.float64)).to(tl.int64), 1)
    return tl.where(top_p < 1, allowed, UNLIMITED)


@triton.jit
def _last_bin_needed(
    settings: tl.tensor, peak_keys: tl.tensor, peak: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """A bin past which no threshold can lie, so that most tokens need no atomic addition."""
    top_k = tl.load(settings + TOP_K)
    top_p = read(settings + TOP_P, tl.float64)
    last = tl.full((), -1, tl.int32)
    if top_k > 0:  # up to this bin there are more than top_k of the blocks' peaks alone
        peak_bins = bin_of(peak - key_score(peak_keys), settings)
        peak_bins = tl.where(peak_keys == LEAST_KEY, BINS, peak_bins)
        trials = (tl.arange(0, _TRIAL_BINS) + 1) * (BINS // _TRIAL_BINS) - 1
        counts = tl.sum((peak_bins[None, :] <= trials[:, None]).to(tl.int32), 1)
        last = tl.min(tl.where(counts > top_k, trials, BINS), 0)
    elif top_p < 1:  # all the tokens past this gap have less than half of 1 - top_p together
        last = bin_of(tl.log(2 * width / (1 - top_p)).to(tl.float32), settings)
    return tl.minimum(last, BINS - 2)


@triton.jit(do_not_specialize=["nodes", "all_settings"])
def fill_histograms(
    histograms: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    nodes: tl.tensor,
    all_settings: tl.tensor,
    BLOCK: tl.constexpr,
    ROOM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Add one block of a row to its histograms. Tokens past the last bin needed add only mass."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    settings = settings_of(all_settings, row_node(nodes))
    peak_keys = block_peaks(keys, blocks, ROOM, COUNT)
    peak = key_score(tl.max(peak_keys, 0))
    if needs_thresholds(settings, peak):
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        gap = peak - tl.load(scores + row * blocks * BLOCK + column)
        bins, mass = bin_of(gap, settings), mass_of(gap)
        needed = bins <= _last_bin_needed(settings, peak_keys, peak, width)
        histograms += row * HISTOGRAM_WORDS
        tl.atomic_add(histograms + bins, tl.full((BLOCK,), 1, tl.int64), needed, sem="relaxed")
        tl.atomic_add(histograms + MASSES + bins, mass, needed, sem="relaxed")
        tail = tl.sum(tl.where(needed, 0, mass), 0)
        tl.atomic_add(histograms + MASSES + BINS - 1, tail, sem="relaxed")


@triton.jit
def open_bins(
    counts: tl.tensor, masses: tl.tensor, settings: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first and the last bin in which top-p's threshold may lie, and the bin of top-k's.

    Top-p's has a range because the top-k's mass is known only to within that bin's. All bins before
    the first are kept. `BINS` stands for none.
    """
    bins = tl.arange(0, BINS)
    top_k = tl.load(settings + TOP_K)
    k_bin = tl.sum(((tl.cumsum(counts, 0) <= top_k) | (top_k == 0)).to(tl.int32), 0)
    if COUNT > 1:  # the last bin is never counted, but only top-p is sure to drop it
        k_bin = tl.minimum(k_bin, tl.where(read(settings + TOP_P, tl.float64) < 1, BINS, BINS - 1))
    least = mass_allowed(settings, tl.sum(tl.where(bins < k_bin, masses, 0), 0))
    most = mass_allowed(settings, tl.sum(tl.where(bins <= k_bin, masses, 0), 0))
    running = tl.cumsum(masses, 0)
    first = tl.sum((running < least).to(tl.int32), 0)
    last = tl.sum((running < most).to(tl.int32), 0)
    return tl.minimum(first, k_bin), tl.minimum(last, k_bin), k_bin


@triton.jit
def is_open(bins: tl.tensor, first: tl.tensor, last: tl.tensor, k_bin: tl.tensor) -> tl.tensor:
    return ((first <= bins) & (bins <= last)) | (bins == k_bin)

"""Top-k, top-p and min-p without a sort: three kernels that follow `score_blocks`.

1. `fill_histograms` counts tokens and their masses in bins of score. Those say, for all but a few
   open bins, that all of a bin's tokens are kept or that none is.
2. `sift_blocks` finds the noisy leaders in the kept bins, and lists the open bins' tokens.
3. `settle_row` finds the exact thresholds in that list. It alone is one program a row. The list is
   short unless much of the vocabulary has nearly one score, and a threshold falls there.
"""

import triton
import triton.language as tl

from dist_specdec.kernels.triton.histograms import (
    BINS,
    HISTOGRAM_WORDS,
    LIST_LENGTH,
    MASSES,
    UNLIMITED,
    bin_of,
    is_open,
    mass_allowed,
    mass_of,
    needs_thresholds,
    open_bins,
)
from dist_specdec.kernels.triton.keys import LEAST_KEY, greatest, key_score, merged, sort_key
from dist_specdec.kernels.triton.nodes import (
    MIN_P,
    TOP_K,
    TOP_P,
    read,
    row_node,
    settings_of,
    truncates,
)
from dist_specdec.kernels.triton.scoring import (
    block_peaks,
    gumbel_noise,
    row_leaders,
    store_block_leaders,
    store_picks,
    with_ids,
)


@triton.jit
def _noisy_leaders(
    scores: tl.tensor,
    column: tl.tensor,
    kept: tl.tensor,
    peak: tl.tensor,
    ids: tl.tensor,
    settings: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The greatest keys of score plus noise, among the `kept` columns that min-p keeps too."""
    min_p = read(settings + MIN_P, tl.float64)
    if min_p > 0:
        kept &= scores.to(tl.float64) >= peak.to(tl.float64) + tl.log(min_p)
    leaders = tl.full((COUNT,), LEAST_KEY, tl.int64)
    if tl.max(kept.to(tl.int32), 0) > 0:  # noise takes two logarithms in fp64
        noisy = scores + gumbel_noise(settings, tl.load(ids + column, kept, 0))
        leaders = greatest(tl.where(kept, sort_key(noisy, column), LEAST_KEY), COUNT)
    return leaders


@triton.jit(do_not_specialize=["ids", "nodes", "all_settings"])
def sift_blocks(
    noisy_keys: tl.tensor,
    lists: tl.tensor,
    histograms: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    nodes: tl.tensor,
    all_settings: tl.tensor,
    BLOCK: tl.constexpr,
    ROOM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """One block's best noisy keys in the kept bins. Its open columns join the row's list."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    settings = settings_of(all_settings, row_node(nodes))
    peak = key_score(tl.max(block_peaks(keys, blocks, ROOM, COUNT), 0))
    if needs_thresholds(settings, peak):
        histograms += row * HISTOGRAM_WORDS
        counts = tl.load(histograms + tl.arange(0, BINS)).to(tl.int32)
        masses = tl.load(histograms + MASSES + tl.arange(0, BINS))
        first, last, k_bin = open_bins(counts, masses, settings, COUNT)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        own = tl.load(scores + row * blocks * BLOCK + column)
        bins = bin_of(peak - own, settings)
        kept = bins < tl.minimum(first, BINS - 1)  # which leaves out the padding
        leaders = _noisy_leaders(own, column, kept, peak, ids, settings, COUNT)
        store_block_leaders(noisy_keys, leaders, COUNT)
        listed = is_open(bins, first, last, k_bin) & (own > float("-inf"))
        count = tl.sum(listed.to(tl.int32), 0)
        if count > 0:
            start = tl.atomic_add(histograms + LIST_LENGTH, count.to(tl.int64), sem="relaxed")
            place = start + tl.cumsum(listed.to(tl.int32), 0) - 1
            tl.store(lists + row * blocks * BLOCK + place, column, listed)


@triton.jit
def _listed(
    columns: tl.tensor, length: tl.tensor, scores: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The columns, scores and keys of one block of the list. Its padding has `LEAST_KEY`."""
    inside = start + tl.arange(0, BLOCK) < length
    column = tl.load(columns + start + tl.arange(0, BLOCK), inside, 0)
    score = tl.load(scores + column)
    return column, score, tl.where(inside, sort_key(score, column), LEAST_KEY)


@triton.jit
def _threshold(
    columns: tl.tensor,
    length: tl.tensor,
    scores: tl.tensor,
    peak: tl.tensor,
    allowed: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The least key above which the list has less mass than `allowed`.

    If `peak` is None every key weighs 1. This bisects, and moves each bound on to the nearest
    listed key, so it takes about log2(length) passes.
    """
    low = tl.full((), LEAST_KEY + 1, tl.int64)
    high = tl.full((), UNLIMITED, tl.int64)
    while low < high:
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without overflow
        weight = tl.zeros((BLOCK,), tl.int64)
        below = tl.broadcast_to(low, (BLOCK,))
        above = tl.broadcast_to(high, (BLOCK,))
        for start in range(0, length, BLOCK):
            _, score, key = _listed(columns, length, scores, start, BLOCK)
            weight += tl.where(key > middle, 1 if peak is None else mass_of(peak - score), 0)
            below = tl.where(key > middle, below, tl.maximum(below, key))
            above = tl.where(key > middle, tl.minimum(above, key), above)
        if tl.sum(weight, 0) < allowed:
            high = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    return low


@triton.jit(do_not_specialize=["ids", "nodes", "all_settings"])
def settle_row(
    picks: tl.tensor,
    noisy_keys: tl.tensor,
    lists: tl.tensor,
    histograms: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    nodes: tl.tensor,
    all_settings: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    ROOM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """A row's picks: the best of its blocks', and of the listed tokens that the thresholds keep."""
    row = tl.program_id(0).to(tl.int64)
    settings = settings_of(all_settings, row_node(nodes))
    leaders = row_leaders(keys, blocks, ROOM, COUNT)
    peak = key_score(tl.max(leaders, 0))
    if needs_thresholds(settings, peak):
        histograms += row * HISTOGRAM_WORDS
        scores += row * blocks * BLOCK
        columns = lists + row * blocks * BLOCK
        length = tl.load(histograms + LIST_LENGTH).to(tl.int32)
        bins = tl.arange(0, BINS)
        counts = tl.load(histograms + bins).to(tl.int32)
        masses = tl.load(histograms + MASSES + bins)
        first, last, k_bin = open_bins(counts, masses, settings, COUNT)
        unlisted_top_k = (bins < k_bin) & ~is_open(bins, first, last, k_bin)

        least = tl.full((), LEAST_KEY + 1, tl.int64)
        top_k = tl.load(settings + TOP_K)
        if (top_k > 0) & (k_bin < BINS):
            room = top_k - tl.sum(tl.where(unlisted_top_k, counts, 0), 0)
            least = _threshold(columns, length, scores, None, room, BLOCK)
        if read(settings + TOP_P, tl.float64) < 1:
            total = tl.sum(tl.where(unlisted_top_k, masses, 0), 0)
            for start in range(0, length, BLOCK):
                _, score, key = _listed(columns, length, scores, start, BLOCK)
                total += tl.sum(tl.where(key >= least, mass_of(peak - score), 0), 0)
            allowed = mass_allowed(settings, total) - tl.sum(tl.where(bins < first, masses, 0), 0)
            least = tl.maximum(least, _threshold(columns, length, scores, peak, allowed, BLOCK))

        leaders = row_leaders(noisy_keys, blocks, ROOM, COUNT)
        for start in range(0, length, BLOCK):
            column, score, key = _listed(columns, length, scores, start, BLOCK)
            noisy = _noisy_leaders(score, column, key >= least, peak, ids, settings, COUNT)
            leaders = merged(leaders, noisy, COUNT)
    elif truncates(settings):  # an infinite peak is all that is kept
        leaders = tl.where(tl.arange(0, COUNT) == 0, leaders, LEAST_KEY)
    store_picks(picks, with_ids(leaders, ids), settings, COUNT)

"""The sampler's kernels for rows that drop no token: scores, noise, and the argmax.

A key is a `sort_keys` value. On one rank it holds a column, and between ranks an id. Each step
keeps the `COUNT` greatest keys, its *leaders*: one for `sample`, and `CHOICES` for `best`.
"""

import triton
import triton.language as tl

from dist_specdec.kernels.triton.keys import LEAST_KEY, greatest, key_index, key_score, sort_key
from dist_specdec.kernels.triton.nodes import (
    BANNED,
    BANS,
    BIASED,
    FREQUENCY_PENALTY,
    IN_OUTPUT,
    MASK,
    NO_DRAFT,
    NO_MASK,
    NO_PARENT,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SLOT,
    STREAM,
    TEMPERATURE,
    penalises,
    read,
    row_node,
    settings_of,
    truncates,
)

_NEVER = tl.constexpr(float("-inf"))  # the score of a token that may not be sampled


@triton.jit
def gumbel_noise(settings: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """A node's noise for int64 ids: SplitMix64, to a uniform value, to -log(-log(u))."""
    z = (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + read(settings + STREAM, tl.uint64)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(-tl.log(uniform)).to(tl.float32)


@triton.jit
def store_block_leaders(keys: tl.tensor, leaders: tl.tensor, COUNT: tl.constexpr) -> None:
    """Write this program's part of `[rows, blocks, COUNT]` keys."""
    block = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(keys + block * COUNT + tl.arange(0, COUNT), leaders)


@triton.jit
def block_peaks(
    keys: tl.tensor, blocks: tl.tensor, ROOM: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The greatest key of each of the row's blocks, padded to `ROOM`."""
    block = tl.arange(0, ROOM)
    return tl.load(keys + (tl.program_id(0) * blocks + block) * COUNT, block < blocks, LEAST_KEY)


@triton.jit
def row_leaders(
    keys: tl.tensor, blocks: tl.tensor, ROOM: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The greatest keys of all the row's blocks."""
    return greatest(block_peaks(keys, blocks * COUNT, ROOM * COUNT, 1), COUNT)


@triton.jit
def with_ids(leaders: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Keys that hold ids in place of columns. Padding becomes the first id, scored -inf."""
    scores = key_score(leaders)
    possible = scores > _NEVER
    tokens = tl.load(ids + tl.where(possible, key_index(leaders), 0))
    return sort_key(tl.where(possible, scores, _NEVER), tokens)


@triton.jit
def store_picks(
    picks: tl.tensor, leaders: tl.tensor, settings: tl.tensor, COUNT: tl.constexpr
) -> None:
    """Write the row's part of `sample`'s result, or of `best`'s, from keys that hold ids."""
    row, place = tl.program_id(0), tl.arange(0, COUNT)
    if COUNT == 1:
        tl.store(picks + row + place, key_index(leaders))
    else:
        temperature = read(settings + TEMPERATURE, tl.float32)
        scores = key_score(leaders) * tl.where(temperature != 0, temperature, 1.0)
        possible = scores > _NEVER
        picks += row * 2 * COUNT + place
        tl.store(picks, tl.where(possible, key_index(leaders), NO_DRAFT))
        tl.store(picks + COUNT, tl.where(possible, scores, _NEVER).to(tl.int32, bitcast=True))


@triton.jit
def _load_logits(
    logits: tl.tensor, column: tl.tensor, inside: tl.tensor, WIDTHS: tl.constexpr
) -> tl.tensor:
    """Columns of this program's row, from `[ranks, rows, WIDTHS[0]]`."""
    offset = tl.program_id(0).to(tl.int64) * WIDTHS[0] + column
    rank_stride = tl.num_programs(0).to(tl.int64) * WIDTHS[0]
    end = 0
    for rank in tl.static_range(len(WIDTHS) - 1):
        end += WIDTHS[rank]
        offset += tl.where(column >= end, rank_stride - WIDTHS[rank], 0)
    return tl.load(logits + offset, inside, 0)


@triton.jit
def _penalise(
    scores: tl.tensor,
    ids: tl.tensor,
    tally: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    node: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    """Scores after the penalties, which count the tallies and the drafts up to the root."""
    parent = tl.load(parents + node)
    while parent != NO_PARENT:
        tally += tl.where(ids == tl.load(tokens + node), IN_OUTPUT, 0)
        node = parent
        parent = tl.load(parents + node)
    factor = tl.broadcast_to(read(settings + REPETITION_PENALTY, tl.float32), scores.shape)
    damped = tl.where(scores > 0, tl.div_rn(scores, factor), scores * factor)
    scores = tl.where((tally | BANNED) != BANNED, damped, scores)
    output = tally // IN_OUTPUT
    scores -= output.to(tl.float32) * read(settings + FREQUENCY_PENALTY, tl.float32)
    return scores - tl.where(output > 0, read(settings + PRESENCE_PENALTY, tl.float32), 0)


@triton.jit(do_not_specialize=["ids", "nodes", "tokens", "parents", "all_settings", "masks"])
def score_blocks(
    keys: tl.tensor,
    saved_scores: tl.tensor,
    histograms: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    width: tl.tensor,
    nodes: tl.tensor,
    biases: tl.tensor,
    tallies: tl.tensor,
    vocab: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    all_settings: tl.tensor,
    masks: tl.tensor,
    mask_words: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    HISTOGRAM_WORDS: tl.constexpr,
) -> None:
    """The best keys in one block of a row, with noise unless the row is greedy or truncates.

    For a row that truncates it also saves the scores, `[rows, blocks x BLOCK]`, and clears the
    histograms. Those two are None if no row does, as `biases` and `masks` are if no row has any.
    """
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    node = row_node(nodes)
    settings = settings_of(all_settings, node)
    column = block * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    scores = _load_logits(logits, column, inside, WIDTHS)

    if biases is not None:  # noqa: SIM102, since only this test is settled while compiling
        if tl.load(settings + BIASED) != 0:
            slot_biases = biases + tl.load(settings + SLOT).to(tl.int64) * vocab
            scores += tl.load(slot_biases + tl.load(ids + column, inside, 0))
    bans = tl.load(settings + BANS) != 0
    if penalises(settings) | bans:
        tallied = tl.load(ids + column, inside, 0)
        tally = tl.load(tallies + tl.load(settings + SLOT).to(tl.int64) * vocab + tallied)
        scores = _penalise(scores, tallied, tally, tokens, parents, node, settings)
        scores = tl.where(bans & ((tally & BANNED) != 0), _NEVER, scores)
    if masks is not None:
        mask = tl.load(settings + MASK)
        if mask != NO_MASK:
            masked = tl.load(ids + column, inside, 0).to(tl.int32)
            words = tl.load(masks + mask * mask_words + (masked >> 5))
            scores = tl.where(((words >> (masked & 31)) & 1) != 0, scores, _NEVER)
    scores = tl.where(inside & (scores == scores), scores, _NEVER)

    temperature = read(settings + TEMPERATURE, tl.float32)
    if temperature != 0:
        scores = tl.div_rn(scores, tl.broadcast_to(temperature, scores.shape))
        if not truncates(settings):
            scores += gumbel_noise(settings, tl.load(ids + column, inside, 0))
        elif saved_scores is not None:
            tl.store(saved_scores + row * tl.num_programs(1) * BLOCK + column, scores)
            for first in range(block * BLOCK, HISTOGRAM_WORDS, tl.num_programs(1) * BLOCK):
                word = first + tl.arange(0, BLOCK)
                tl.store(histograms + row * HISTOGRAM_WORDS + word, 0, word < HISTOGRAM_WORDS)
    store_block_leaders(keys, greatest(sort_key(scores, column), COUNT), COUNT)


@triton.jit(do_not_specialize=["ids", "nodes", "all_settings"])
def best_of_blocks(
    picks: tl.tensor,
    rank_keys: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    nodes: tl.tensor,
    all_settings: tl.tensor,
    blocks: tl.tensor,
    ROOM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """A row's picks on this rank, and their keys for the other ranks."""
    leaders = with_ids(row_leaders(keys, blocks, ROOM, COUNT), ids)
    store_picks(picks, leaders, settings_of(all_settings, row_node(nodes)), COUNT)
    tl.store(rank_keys + tl.program_id(0) * COUNT + tl.arange(0, COUNT), leaders)


@triton.jit(do_not_specialize=["nodes", "all_settings"])
def best_of_ranks(
    picks: tl.tensor,
    rank_keys: tl.tensor,
    nodes: tl.tensor,
    all_settings: tl.tensor,
    ranks: tl.tensor,
    ROOM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """A row's picks, from `[ranks, rows, COUNT]` keys."""
    entry = tl.arange(0, ROOM * COUNT)
    rank = entry // COUNT
    offset = (rank * tl.num_programs(0) + tl.program_id(0)) * COUNT + entry % COUNT
    leaders = greatest(tl.load(rank_keys + offset, rank < ranks, LEAST_KEY), COUNT)
    store_picks(picks, leaders, settings_of(all_settings, row_node(nodes)), COUNT)

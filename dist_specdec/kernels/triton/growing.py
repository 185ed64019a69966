"""The kernel that grows a search's candidates by one depth: `SearchKernels.extend`.

Every rank must find the same tree. So each float operation here is one that IEEE 754 defines, in a
fixed order, and the chances have the bits that native/search.c gives them.
"""

import triton
import triton.language as tl

from dist_specdec import confidence
from dist_specdec.kernels import search
from dist_specdec.kernels.triton.keys import greatest, key_index, key_score, sort_key
from dist_specdec.kernels.triton.nodes import NO_DRAFT, field_of, read

LEAST_CHANCE = tl.constexpr(search.LEAST_CHANCE)
_CHOICES = tl.constexpr(confidence.CHOICES)
_LARGEST_GAP = tl.constexpr(confidence.LARGEST_GAP)
_INFINITY = tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with this has no fraction

_FORK_WORDS = tl.constexpr(search.FORK_WORDS)
_FIRST_PARENT = field_of(search.FORK, "first_parent")
_PARENTS = field_of(search.FORK, "parents")
_FIRST_CHILD = field_of(search.FORK, "first_child")
_CHILDREN = field_of(search.FORK, "children")
_SHARPNESS = field_of(search.FORK, "sharpness")
_MISS = field_of(search.FORK, "miss")
_CROWDING = field_of(search.FORK, "crowding")


@triton.jit
def _exponential(x: tl.tensor) -> tl.tensor:
    """As `exponential` in native/vector.h. A GPU's own is an approximation, free to change."""
    x = tl.minimum(tl.where(x > -80, x, -80.0), 80.0)
    whole = (x * 1.44269504 + _ROUNDER) - _ROUNDER
    rest = tl.fma(whole, 2.12194440e-4, tl.fma(whole, -0.693359375, x))
    series = tl.fma(tl.fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120)
    series = tl.fma(tl.fma(tl.fma(series, rest, 1 / 24), rest, 1 / 6), rest, 0.5)
    series = tl.fma(tl.fma(series, rest, 1.0), rest, 1.0)
    return series * ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _of_choice(values: tl.tensor, choice: tl.constexpr) -> tl.tensor:
    """One column of `[parents, CHOICES]`."""
    return tl.sum(tl.where(tl.arange(0, _CHOICES)[None, :] == choice, values, 0.0), 1)


@triton.jit
def _calibrated(scores: tl.tensor, fork: tl.tensor) -> tl.tensor:
    """`Calibration.chances` of each row of `[parents, CHOICES]`."""
    best = _of_choice(scores, 0)[:, None]
    possible = (tl.abs(best) < _INFINITY) & (scores > -_INFINITY)
    gaps = tl.maximum(tl.where(possible, best, 0.0) - tl.where(possible, scores, 0.0), 0.0)
    weights = tl.where(possible, _exponential(-read(fork + _SHARPNESS, tl.float32) * gaps), 0.0)
    capped = tl.where(possible, tl.minimum(gaps, _LARGEST_GAP), _LARGEST_GAP)
    crowding = read(fork + _CROWDING, tl.float32) * _of_choice(capped, _CHOICES - 1)
    total = _exponential(read(fork + _MISS, tl.float32) - crowding)
    for choice in tl.static_range(_CHOICES):  # the compiler would choose the order of a `tl.sum`
        total += _of_choice(weights, choice)
    return tl.div_rn(weights, tl.broadcast_to(total[:, None], weights.shape))


@triton.jit(do_not_specialize=["tokens", "parents", "chances", "choices", "forks"])
def extend_forks(
    tokens: tl.tensor, parents: tl.tensor, chances: tl.tensor, choices: tl.tensor, forks: tl.tensor
) -> None:
    """Fill in one fork's children, from the likeliest choices of its parents."""
    fork = forks + tl.program_id(0) * _FORK_WORDS
    first_parent = tl.load(fork + _FIRST_PARENT)
    number = tl.arange(0, _CHOICES)  # of a parent, a choice or a child
    present = number[:, None] < tl.load(fork + _PARENTS)
    parent = first_parent + number[:, None]
    inherited = tl.load(chances + parent, present, 0).to(tl.float32, bitcast=True)
    scores = tl.load(choices + (2 * parent + 1) * _CHOICES + number[None, :], inherited > 0, 0)
    offers = inherited * _calibrated(scores.to(tl.float32, bitcast=True), fork)
    offers = tl.reshape(tl.where(offers >= LEAST_CHANCE, offers, 0.0), (_CHOICES * _CHOICES,))
    leaders = greatest(sort_key(offers, tl.arange(0, _CHOICES * _CHOICES)), _CHOICES)

    chance = key_score(leaders)
    offer = tl.where(chance > 0, key_index(leaders), 0)
    its_parent = first_parent + offer // _CHOICES
    token = tl.load(choices + 2 * its_parent * _CHOICES + offer % _CHOICES, chance > 0, NO_DRAFT)
    child = tl.load(fork + _FIRST_CHILD) + number
    wanted = number < tl.load(fork + _CHILDREN)
    tl.store(tokens + child, token, wanted)
    tl.store(parents + child, its_parent, wanted)
    tl.store(chances + child, chance.to(tl.int32, bitcast=True), wanted)

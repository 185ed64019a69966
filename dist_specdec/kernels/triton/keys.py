"""Sort keys, as kernels/keys.py defines them, and finding the greatest few."""

import triton
import triton.language as tl

LEAST_KEY = tl.constexpr(-(2**63))  # pads a list of keys; its score is NaN


@triton.jit
def sort_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with +0
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((order.to(tl.int64) + 1) << 32) - 1 - index


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return (~key).to(tl.int32)


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    order = (key >> 32).to(tl.int32)
    return (order ^ ((order >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def greatest(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The `COUNT` greatest distinct keys, greatest first, padded with `LEAST_KEY`."""
    place = tl.arange(0, COUNT)
    key = tl.max(keys, 0)
    leaders = tl.where(place == 0, key, LEAST_KEY)
    for runner_up in range(1, COUNT):
        key = tl.max(tl.where(keys < key, keys, LEAST_KEY), 0)
        leaders = tl.where(place == runner_up, key, leaders)
    return leaders


@triton.jit
def merged(leaders: tl.tensor, others: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The `greatest` of two of its results."""
    if COUNT == 1:
        both = tl.maximum(leaders, others)
    else:
        both = greatest(tl.reshape(tl.join(leaders, others), (2 * COUNT,)), COUNT)
    return both

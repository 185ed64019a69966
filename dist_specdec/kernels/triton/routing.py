"""A mixture's router: its logits, and the kernel that chooses a row's experts from them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.experts import RouterWeights, Routing
from dist_specdec.kernels.triton import matmul
from dist_specdec.kernels.triton.keys import LEAST_KEY, key_index, key_score, sort_key
from dist_specdec.kernels.triton.launching import Launch, power_of_two
from dist_specdec.kernels.triton.matrices import lay_out
from dist_specdec.kernels.triton.norms import sum_in_pairs
from dist_specdec.kernels.triton.summation import load_sum

_NEVER = tl.constexpr(float("-inf"))


def route(launch: Launch, x: Tensor, router: RouterWeights) -> Routing:
    """Two launches. The logits are a product in fp32, whatever the engine's dtype."""
    shape = router.shape
    logits = matmul.multiply(launch, x, lay_out(router.matrix), torch.float32, fused=True)
    experts = x.new_empty(len(x), shape.chosen, dtype=torch.int32)
    weights = x.new_empty(len(x), shape.chosen, dtype=torch.float32)
    groups = shape.groups if shape.chosen_groups < shape.groups else 1
    launch(
        _choose_experts,
        (len(x),),
        *(experts, weights, logits.spans, router.bias, router.scales, float(shape.scale)),
        ADDITIONS=logits.additions,
        SOFTMAX=shape.scoring == "softmax",
        RENORMALISE=shape.renormalise,
        CHOSEN=shape.chosen,
        CHOSEN_ROOM=power_of_two(shape.chosen),
        CHOSEN_GROUPS=shape.chosen_groups,
        GROUPS=groups,
        GROUPS_ROOM=power_of_two(groups),
        MEMBERS=shape.count // groups,
        MEMBERS_ROOM=power_of_two(shape.count // groups),
        num_warps=1,  # so that none of its many reductions needs a barrier
        enable_fp_fusion=False,  # it is compiled for each number of spans, and must round alike
    )
    return Routing(experts, weights)


@triton.jit
def _scores(logits: tl.tensor, inside: tl.tensor, SOFTMAX: tl.constexpr) -> tl.tensor:
    """The softmax over all logits that are `inside`, or the sigmoid of each."""
    if SOFTMAX:
        logits = tl.where(inside, logits, _NEVER)
        powers = tl.exp(logits - tl.max(logits))
        scores = powers / sum_in_pairs(tl.reshape(powers, (1, powers.numel)))
    else:
        small = tl.exp(-tl.abs(logits))
        scores = tl.where(logits < 0, small, 1.0) / (1 + small)
    return scores


@triton.jit
def _in_best_groups(keys: tl.tensor, GROUPS: tl.constexpr, CHOSEN: tl.constexpr) -> tl.tensor:
    """Whether each group of `[groups, members]` keys is among those whose best two are highest."""
    group = tl.arange(0, keys.shape[0])
    best = tl.max(keys, 1)
    second = tl.max(tl.where(keys < best[:, None], keys, LEAST_KEY), 1)
    merits = sort_key(key_score(best) + key_score(second), group)
    merits = tl.where(group < GROUPS, merits, LEAST_KEY)
    return tl.sum((merits[None, :] > merits[:, None]).to(tl.int32), 1) < CHOSEN


@triton.jit
def _choose_experts(
    experts: tl.tensor,
    weights: tl.tensor,
    spans: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    ADDITIONS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALISE: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOSEN_ROOM: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_ROOM: tl.constexpr,
    MEMBERS: tl.constexpr,
    MEMBERS_ROOM: tl.constexpr,
) -> None:
    """One row's experts and weights. Its scores are held as `[groups, members]`.

    Experts are compared by sort keys, which all differ even if the scores are NaN.
    """
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS_ROOM)[:, None]
    member = tl.arange(0, MEMBERS_ROOM)[None, :]
    expert = group * MEMBERS + member
    inside = (group < GROUPS) & (member < MEMBERS)
    stride = tl.num_programs(0).to(tl.int64) * (GROUPS * MEMBERS)
    logits = load_sum(spans + row * (GROUPS * MEMBERS) + expert, stride, inside, ADDITIONS)
    scores = _scores(logits, inside, SOFTMAX)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, inside, 0.0)
    keys = tl.where(inside, sort_key(merits, expert), LEAST_KEY)
    if GROUPS > 1:
        keys = tl.where(_in_best_groups(keys, GROUPS, CHOSEN_GROUPS)[:, None], keys, LEAST_KEY)

    place = tl.arange(0, CHOSEN_ROOM)[None, :]
    chosen = tl.zeros((1, CHOSEN_ROOM), tl.int32)
    weight = tl.zeros((1, CHOSEN_ROOM), tl.float32)
    for turn in range(CHOSEN):
        best = tl.max(keys)
        chosen = tl.where(place == turn, key_index(best), chosen)
        weight = tl.where(place == turn, tl.sum(tl.where(keys == best, scores, 0.0)), weight)
        keys = tl.where(keys == best, LEAST_KEY, keys)
    if RENORMALISE:
        weight /= sum_in_pairs(weight) + 1e-20
    weight *= scale
    if scales is not None:
        weight *= tl.load(scales + chosen)
    tl.store(experts + row * CHOSEN + place, chosen, place < CHOSEN)
    tl.store(weights + row * CHOSEN + place, weight, place < CHOSEN)

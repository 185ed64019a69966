"""Sorting a rank's pairs into blocks, each of which one program multiplies by one expert.

How many pairs an expert gets is known only on the device. So the host launches programs for the
most blocks that any routing could need, and a program whose block is empty ends at once.

Say that p pairs belong to the slots before slot s. Its blocks then start at block

    min(p, p // height + s)

From one slot to the next, both terms grow by at least the blocks that the slot's pairs fill. So the
program that sorts a slot's pairs needs only to count those before it, and waits for no other.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import TICKET_STRIDE, TICKETS, Routing
from dist_specdec.kernels.triton.launching import Launch, power_of_two

_LOWEST = 16  # pairs in a block: the fewest that a product's tile has
_HIGHEST = 64  # with more, the fp64 sums of `accumulate` would not fit in registers
_AT_ONCE = 1024  # pairs that a program looks at, and blocks that it lists
_TICKETS = tl.constexpr(TICKETS)
_TICKET_STRIDE = tl.constexpr(TICKET_STRIDE)


class Blocks(NamedTuple):
    """This backend's `Pairs`. Pair i is choice i % chosen of row i // chosen."""

    table: Tensor  # int32 [blocks, 3]: the slot, and the start and stop in `members`
    members: Tensor  # int32 [rows x chosen]: the rank's pairs by slot, and then anything
    weights: Tensor  # as in `Routing`
    height: int  # the most pairs in a block


def _height(pairs: int, experts: int, dtype: torch.dtype) -> int:
    """Room for twice an expert's mean share of the pairs, so that few need a second block."""
    if dtype == torch.float32:  # which has only one tile
        return _LOWEST
    return min(power_of_two(max(2 * pairs // experts, _LOWEST)), _HIGHEST)


def dispatch(
    launch: Launch,
    routing: Routing,
    batch: Batch,
    shares: Tensor,
    slots: int,
    loads: Tensor,
    padding_slot: int,
    dtype: torch.dtype,
) -> Blocks:
    rows, chosen = routing.experts.shape
    pairs = rows * chosen
    height = _height(pairs, len(shares), dtype)
    count = min(pairs, pairs // height + slots)
    table = routing.experts.new_empty(count, 3)
    members = routing.experts.new_empty(pairs)
    launch(
        _sort_pairs,
        (slots,),
        *(table, members, loads, routing.experts, batch.positions, batch.slots, shares),
        *(padding_slot, pairs, count, height),
        CHOSEN=chosen,
        AT_ONCE=_AT_ONCE,
    )
    return Blocks(table, members, routing.weights, height)


@triton.jit
def read_block(table: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, ...]:
    """A block's slot, and its start and stop in `members`. It is empty unless start < stop."""
    entry = table + 3 * block
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _read_pairs(
    pair: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    shares: tl.tensor,
    padding_slot: tl.tensor,
    CHOSEN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each pair's expert and its slot, and whether this rank computes it."""
    inside = pair < pairs
    is_real = inside & (tl.load(sequences + pair // CHOSEN, inside, 0) != padding_slot)
    expert = tl.load(experts + pair, inside, 0)
    position = tl.load(positions + pair // CHOSEN, inside, 0)
    ticket = position % _TICKETS * _TICKET_STRIDE % _TICKETS
    share = shares + 3 * expert
    is_own = is_real & (tl.load(share + 1) <= ticket) & (ticket < tl.load(share + 2))
    return expert, tl.load(share), is_own


@triton.jit(
    do_not_specialize=[
        *("loads", "positions", "sequences", "shares"),
        *("padding_slot", "pairs", "blocks", "height"),
    ]
)
def _sort_pairs(
    table: tl.tensor,
    members: tl.tensor,
    loads: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    shares: tl.tensor,
    padding_slot: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    height: tl.tensor,
    CHOSEN: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One slot's `members`, and its blocks with the empty ones that follow them.

    `sequences` is `Batch.slots`, under another name since a slot here is an expert's.
    """
    slot = tl.program_id(0)
    index = tl.arange(0, AT_ONCE)
    start = tl.full((), 0, tl.int32)
    for first in range(0, pairs, AT_ONCE):
        _, slots, is_own = _read_pairs(
            first + index, pairs, experts, positions, sequences, shares, padding_slot, CHOSEN
        )
        start += tl.sum((is_own & (slots < slot)).to(tl.int32))

    stop = start
    for first in range(0, pairs, AT_ONCE):
        pair = first + index
        expert, slots, is_own = _read_pairs(
            pair, pairs, experts, positions, sequences, shares, padding_slot, CHOSEN
        )
        here = is_own & (slots == slot)
        tl.store(members + stop + tl.cumsum(here.to(tl.int32), 0) - 1, pair, here)
        stop += tl.sum(here.to(tl.int32))
        tl.atomic_add(loads + expert, 1, here, sem="relaxed")

    first_block = tl.minimum(start, start // height + slot)
    next_slots = tl.minimum(stop, stop // height + slot + 1)
    end = tl.where(slot == tl.num_programs(0) - 1, blocks, next_slots)
    for first in range(first_block, end, AT_ONCE):
        block = first + index
        block_start = start + (block - first_block) * height
        entry = table + 3 * block
        tl.store(entry, slot, block < end)
        tl.store(entry + 1, block_start, block < end)
        tl.store(entry + 2, tl.minimum(block_start + height, stop), block < end)

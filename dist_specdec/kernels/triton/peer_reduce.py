"""An all-reduce in one kernel over peer memory, with the bits of `Group.all_reduce`.

Program c of every rank uses channel c of the buffers, and waits only for the other programs c. In a
turn it writes into its peers' banks, raises its flag there, waits for theirs and reads its own
bank. Two banks suffice, because nobody starts turn t + 2 before everyone has finished turn t. The
flags count the turns, so a CUDA graph can replay the kernel, and calls may differ in size.

A small message goes whole to every rank, and each adds it up (one-shot). Of a larger one each rank
adds up a slice, and sends the sums round (two-shot). That waits twice, but moves less.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.summation import Reduction
from dist_specdec.kernels.triton.launching import Launch, blocks, power_of_two
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import BANK_FLOATS, CHANNEL_FLOATS, FLAG_FLOATS

# Covers verification: 390 rows of gemma4-31B. Beyond that, NCCL's pipelining should win.
MAX_FLOATS = 1 << 21
# A bank holds the ranks' parts, and after them the slices' sums.
_SUMS_START = tl.constexpr(BANK_FLOATS // 2)
_BANK_FLOATS = tl.constexpr(BANK_FLOATS)
_CHANNEL_FLOATS = tl.constexpr(CHANNEL_FLOATS)
_FLAG_FLOATS = tl.constexpr(FLAG_FLOATS)


def takes(group: Group, floats: int) -> bool:
    """Whether `all_reduce` serves a message of `reduction.room` x rows x width floats.

    An fp64 value counts as two.
    """
    return group.peer_memory is not None and floats <= MAX_FLOATS


def all_reduce(
    launch: Launch,
    spans: Tensor,
    span_additions: tuple[int, ...],
    group: Group,
    reduction: Reduction,
) -> Tensor:
    """Add this rank's spans into its parts, and finish the sum with the other ranks' parts.

    That is `[spans, rows, width]` to fp32 `[rows, width]`. Missing parts are zero. Spans in fp64
    are sent and added in fp64.
    """
    memory = group.peer_memory
    assert memory is not None
    expected = sum(place // reduction.room == group.rank for place in reduction.places)
    if (missing := expected - len(spans) + sum(span_additions)) > 0:
        spans = torch.cat([spans, spans.new_zeros(missing, *spans.shape[1:])])
        span_additions += (0,) * missing
    y = spans.new_empty(spans.shape[1:], dtype=torch.float32)
    padded_ranks = power_of_two(group.size)
    floats_each = spans.element_size() // y.element_size()
    tile = _SUMS_START.value // (padded_ranks * power_of_two(reduction.room) * floats_each)
    sliced = y.numel() > memory.channels * tile  # one-shot would need a second turn anyway
    turns = blocks(y.numel(), tile * group.size if sliced else tile)
    launch(
        _peer_reduce,
        (min(turns, memory.channels),),
        *(y, spans.contiguous(), memory.addresses, y.numel(), turns, group.rank, memory.patience),
        SPAN_PLACES=tuple(range(len(spans))),
        SPAN_ADDITIONS=span_additions,
        PLACES=reduction.places,
        ADDITIONS=reduction.additions,
        ROOM=reduction.room,
        RANKS=group.size,
        PADDED_RANKS=padded_ranks,
        TILE=tile,
        SLICED=sliced,
        num_stages=1,  # no load may move ahead of a wait
    )
    return y


@triton.jit(do_not_specialize=["turns", "rank", "patience"])
def _peer_reduce(
    y: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    size: tl.tensor,
    turns: tl.tensor,
    rank: tl.tensor,
    patience: tl.tensor,
    SPAN_PLACES: tl.constexpr,
    SPAN_ADDITIONS: tl.constexpr,
    PLACES: tl.constexpr,
    ADDITIONS: tl.constexpr,
    ROOM: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
    TILE: tl.constexpr,
    SLICED: tl.constexpr,
) -> None:
    """One channel's share of the turns. In each, a rank adds up TILE of the `size` sums.

    A sender's flag is 2t once it has sent all of the channel's turn t, and 2t - 1 halfway.
    """
    SUMS_START: tl.constexpr = _SUMS_START * 32 // spans.dtype.element_ty.primitive_bitwidth
    peer = tl.arange(0, PADDED_RANKS)
    is_peer = (peer < RANKS)[:, None]
    column = tl.arange(0, TILE)[None, :]
    own = _channel(addresses + rank)
    theirs = _channel(addresses + peer % RANKS)
    flag = tl.load(own.to(tl.pointer_type(tl.int64)) + rank)
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        bank = _FLAG_FLOATS + (flag & 2) // 2 * _BANK_FLOATS
        inbox = (own + bank).to(spans.dtype) + column
        outboxes = (theirs[:, None] + bank).to(spans.dtype) + column
        flag += 2
        if SLICED:
            at = (turn * RANKS + peer[:, None]) * TILE + column
            inside = is_peer & (at < size)
        else:
            at = turn * TILE + column
            inside = at < size
        parts = _add_up(spans + at, size, inside, SPAN_PLACES, SPAN_ADDITIONS)
        for part in tl.static_range(len(parts)):
            tl.store(outboxes + (rank * ROOM + part) * TILE, parts[part], is_peer)
        met = _meet(own, theirs, peer % RANKS, rank, flag - 1 if SLICED else flag, patience)
        total = _add_up(inbox, TILE, column < TILE, PLACES, ADDITIONS)[0]
        total = tl.where(met, total, float("nan"))
        if SLICED:
            tl.store(outboxes + SUMS_START + rank * TILE, total, is_peer)
            met = _meet(own, theirs, peer % RANKS, rank, flag, patience)
            sums = inbox + SUMS_START + peer[:, None] * TILE
            total = tl.where(met, tl.load(sums, cache_modifier=".cg"), float("nan"))
        tl.store(y + at, total, inside)


@triton.jit
def _channel(address: tl.tensor) -> tl.tensor:
    """The start of this program's channel, in the buffers with these entries of `addresses`."""
    buffer = tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)
    return buffer + tl.program_id(0) * _CHANNEL_FLOATS


@triton.jit
def _add_up(
    first: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    PLACES: tl.constexpr,
    ADDITIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Push and add terms as in a `Reduction`, and return the stack from its bottom.

    Loads bypass the L1 cache, which does not see a peer's writes.
    """
    stack = ()  # type: tuple[tl.tensor, ...]
    for term in tl.static_range(len(PLACES)):
        total = tl.load(first + PLACES[term] * stride, inside, 0.0, cache_modifier=".cg")
        for _ in tl.static_range(tl.constexpr(ADDITIONS[term])):
            total = stack[len(stack) - 1] + total
            stack = stack[: len(stack) - 1]
        stack = stack + (total,)
    return stack


@triton.jit
def _meet(
    own: tl.tensor,
    theirs: tl.tensor,
    senders: tl.tensor,
    rank: tl.tensor,
    flag: tl.tensor,
    patience: tl.tensor,
) -> tl.tensor:
    """Raise this rank's flag at every peer, and wait for all of theirs. False if it gave up.

    Only a few threads touch the flags. The barriers extend their release and acquire to the rest.
    """
    tl.debug_barrier()
    tl.atomic_xchg(theirs.to(tl.pointer_type(tl.int64)) + rank, flag, sem="release", scope="sys")
    flags = own.to(tl.pointer_type(tl.int64)) + senders
    slowest = flag - 1
    polls = tl.full((), 0, tl.int32)
    while (slowest < flag) & ((patience == 0) | (polls < patience)):
        slowest = tl.min(tl.atomic_add(flags, 0, sem="acquire", scope="sys"))
        polls += 1
    tl.debug_barrier()
    return slowest >= flag

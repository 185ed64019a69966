"""The cache groups of the paged KV cache, and what one sequence holds in each.

A token's keys and values are a row, and `PAGE` rows are a page. Layers that keep the same rows,
such as all those with one sliding window, form a cache group. All groups take their pages from one
pool, a block at a time: see `pools.py`.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import prod

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import AttentionShape, MambaShape, ModelShape
from dist_specdec.config.sharding import by_kv_head, share

PAGE = 16  # rows in a page
SPARE_SLOTS = 2  # on a rank, past the driver's: one for warming up, one for padding
_WORD = 4  # bytes in each value of a Mamba state


def padding_slot(max_batch: int) -> int:
    """The slot of the rows that pad a pass: the last of the `SPARE_SLOTS`."""
    return max_batch + SPARE_SLOTS - 1


def pages_for(rows: int) -> int:
    return -(-rows // PAGE)


@dataclass(frozen=True)
class CacheGroup:
    """The layers of one model that keep rows of one shape and span, and so share a block table.

    A sequence's pages fill blocks in order: entry n of its table is page n % `pages_per_block` of a
    block. So the blocks that a sequence needs do not depend on what others hold.
    """

    draft: bool  # the drafter's, not the target's
    window: int | None  # if set, older rows are let go
    page_bytes: dict[int, int]  # by rank
    in_flight: int  # the most rows that one sequence writes in a step
    tokens_ahead: int = 0  # a finished row t also depends on so many tokens after t
    layers: tuple[int, ...] = ()  # their numbers in the model
    rewrites: int = 0  # a sequence's last rows, which its next step may write again
    per_request: bool = False  # a page is one layer's whole state, which one sequence alone can use
    source: bool = False  # it holds an encoder's output: written once, never trimmed or shared
    copies: int = 1  # attention groups, each of which has these layers for sequences of its own
    # `size_pools` sets these two.
    pool: int = 0  # an index into `Plan.kv_pools`
    pages_per_block: int = 1

    def covering(self, rows: int) -> int:
        """The entries that a block table needs for so many rows."""
        return min(rows, 1) * len(self.layers) if self.per_request else pages_for(rows)

    def first_needed(self, position: int) -> int:
        """The first page that a query at `position` reads."""
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE

    def held(self, length: int, in_flight: int | None = None) -> int:
        """The most pages that a sequence of this length holds at once.

        `in_flight` is the most rows that it writes in a step, if that is less than the group's.
        """
        if self.window is None:
            return self.covering(length)
        reach = self.window - 1 + self.rewrites + (in_flight or self.in_flight)
        return min(pages_for(length), pages_for(reach - 1) + 1)

    def blocks_for(self, entries: int) -> int:
        """The blocks that a table's first so many entries lie in."""
        return -(-entries // self.pages_per_block)

    def blocks_held(self, length: int, in_flight: int | None = None) -> int:
        """The most blocks that those pages lie in, unless they came from the prefix cache."""
        straddling = self.blocks_for(self.held(length, in_flight) - 1) + 1
        return min(self.blocks_for(self.covering(length)), straddling)

    def block_unit(self, rank: int) -> int:
        """What a block's size must be a multiple of, for a layer to index its pages in all."""
        if self.per_request:
            return _WORD * self.pages_per_block
        return self.page_bytes[rank] // len(self.layers)


def page_shape(layer: AttentionShape, rank: int, size: int) -> tuple[int, ...]:
    """The shape of one page of one layer, on one of `size` ranks."""
    if layer.latent:
        return PAGE, layer.latent.width
    return len(by_kv_head(layer).held(rank, size)), 2, PAGE * layer.head_dim


def state_parts(shape: MambaShape, groups: int) -> tuple[int, int, int]:
    """The 32-bit words of one layer's state for one sequence, on a rank with so many groups.

    They hold the recurrent state, the inputs that a rejection needs, and the state's position.
    """
    recurrent = shape.inner // shape.groups * groups * shape.state
    inputs = (shape.convolved + shape.heads) // shape.groups * groups
    return recurrent, (shape.kernel - 1 + MAX_CHAIN) * inputs, 1


def state_words(shape: MambaShape, rank: int, size: int) -> int:
    """The size of a Mamba layer's page, on one of `size` ranks."""
    return sum(state_parts(shape, len(share(shape.groups, rank, size))))


def declare_groups(
    shape: ModelShape,
    ranks: range,
    attention_groups: int,
    item_bytes: int,
    in_flight: int,
    draft: bool,
    tokens_ahead: int,
) -> list[CacheGroup]:
    """The cache groups that a model needs on these ranks, with no pool yet."""
    members = len(ranks) // attention_groups
    kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, layer in enumerate(shape.layers):
        if shape.attends(number) and layer.borrows is None:
            width = layer.latent.width if layer.latent else layer.head_dim
            kinds[layer.window, layer.heads, layer.kv_heads, width].append(number)
    groups = []
    for numbers in kinds.values():
        layer = shape.layers[numbers[0]]
        page_bytes = {
            rank: item_bytes * len(numbers) * prod(page_shape(layer, index % members, members))
            for index, rank in enumerate(ranks)
        }
        groups.append(
            CacheGroup(draft, layer.window, page_bytes, in_flight, tokens_ahead, tuple(numbers))
        )
    if shape.encoder:  # cross-attention has self-attention's heads
        groups.append(replace(groups[0], source=True))
    if shape.mamba:
        page_bytes = {
            rank: _WORD * state_words(shape.mamba, index, len(ranks))
            for index, rank in enumerate(ranks)
        }
        states = tuple(number for number in range(len(shape.layers)) if shape.mamba_at(number))
        groups.append(
            CacheGroup(draft, None, page_bytes, in_flight, layers=states, per_request=True)
        )
    return [replace(group, copies=attention_groups) for group in groups]

"""The KV pool that cache groups share: the size of its blocks, and how many fit in memory.

A rank's KV memory is one allocation, cut into equal blocks. Any cache group can use any block, as
a whole number of its own pages. gemma4-31B's block is one page of its sliding layers, or ten of
its global ones, or fifty of its EAGLE-3 head.

A block's bytes differ by rank, but its number and the pages that it holds are the same on all.
Under `attention_dp` each attention group hands out the blocks of its own ranks: a copy of the pool.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import NamedTuple

from dist_specdec.config.caches import CacheGroup
from dist_specdec.config.options import Options
from dist_specdec.errors import ConfigError

_DEFAULT_MEMORY = 2 << 30  # of KV on a rank, unless an option or a GPU's free memory says more
_TYPICAL_LENGTH = 4096  # the tokens of the sequence that a block's size is chosen for
_MOST_LARGEST_PAGES = 10  # in a block. With so many, no group's remainder is a tenth of it


@dataclass(frozen=True)
class KvPool:
    """The blocks that some ranks hold.

    A drafter has a second pool if it has ranks of its own, or is undivided where the target is not.
    """

    block_bytes: dict[int, int]  # by rank
    blocks: int  # that the driver hands out
    spare_blocks: int  # after those, for rows that belong to no sequence
    fitting_blocks: int  # in its memory; `blocks` is less if a full batch could not use them
    copies: int  # attention groups, each with so many blocks of its own

    def bytes_on(self, rank: int) -> int:
        return (self.blocks + self.spare_blocks) * self.block_bytes.get(rank, 0)


class KvLayout(NamedTuple):
    """The result of `size_pools`."""

    groups: tuple[CacheGroup, ...]  # each with its pool and its pages in a block
    pools: tuple[KvPool, ...]
    max_seq_len: int


def size_pools(groups: Sequence[CacheGroup], options: Options, model_limit: int) -> KvLayout:
    """Fill `kv_cache_memory` with blocks, up to what a full batch of the longest sequences holds.

    One sequence of the resulting `max_seq_len` fits alone, so preempting the others frees enough.
    """
    longest = options.max_seq_len or model_limit
    typical = min(longest, _TYPICAL_LENGTH)
    groups, block_bytes = _share_blocks(groups, typical)
    copies = {group.pool: group.copies for group in groups}
    share_ranks = len(block_bytes) == 2 and bool(block_bytes[0].keys() & block_bytes[1].keys())

    def held(pool: int, length: int) -> int:
        return sum(group.blocks_held(length) for group in groups if group.pool == pool)

    def spares(pool: int) -> int:
        return held(pool, 1)

    def needed_in(pool: int, length: int) -> int:
        return (held(pool, length) + spares(pool)) * max(block_bytes[pool].values())

    def needed(length: int) -> int:
        """The bytes that one sequence of this length needs, on the fullest rank."""
        needs = [needed_in(pool, length) for pool in range(len(block_bytes))]
        return sum(needs) if share_ranks else max(needs)

    def in_pages(length: int) -> int:
        """As `needed`, if pages and a spare one for each group could be packed without blocks."""
        return max(
            sum((group.held(length) + 1) * group.page_bytes.get(rank, 0) for group in groups)
            for sizes in block_bytes
            for rank in sizes
        )

    shortest = options.max_seq_len or 2
    memory: int | None = options.kv_cache_memory
    if memory is None:
        memory = max(needed(shortest), _DEFAULT_MEMORY)
    if in_pages(shortest) > memory:
        remedy = "raise it or lower max_seq_len" if options.max_seq_len else "raise it"
        raise ConfigError(
            f"a sequence of {shortest} tokens needs {in_pages(shortest):,} bytes of KV per rank, "
            f"but kv_cache_memory is {memory:,}; {remedy}"
        )
    memory = max(memory, needed(shortest))  # what holds its pages is rounded up to its blocks
    max_seq_len = bisect_right(range(1, longest + 1), memory, key=needed)
    portions = [memory] * len(block_bytes)
    if share_ranks:  # so that both fill up together: the drafter's serves all the target's copies
        targets, drafters = needed_in(0, typical), needed_in(1, typical) * copies[0]
        fair = memory * targets // (targets + drafters)
        first = min(max(fair, needed_in(0, max_seq_len)), memory - needed_in(1, max_seq_len))
        portions = [first, memory - first]
    pools = []
    for pool, sizes in enumerate(block_bytes):
        fitting = portions[pool] // max(sizes.values()) - spares(pool)
        full_batch = options.max_batch * held(pool, longest)
        pools.append(KvPool(sizes, min(fitting, full_batch), spares(pool), fitting, copies[pool]))
    return KvLayout(tuple(groups), tuple(pools), max_seq_len)


def _share_blocks(
    groups: Sequence[CacheGroup], length: int
) -> tuple[list[CacheGroup], list[dict[int, int]]]:
    """The groups, each with its pool and its pages in a block, and each pool's `block_bytes`."""
    target = next(group for group in groups if not group.draft)

    def is_apart(group: CacheGroup) -> bool:
        return group.copies != target.copies or not group.page_bytes.keys() & target.page_bytes

    groups = [replace(group, pool=int(is_apart(group))) for group in groups]
    block_bytes = []
    for pool in sorted({group.pool for group in groups}):
        members = [index for index, group in enumerate(groups) if group.pool == pool]
        packed = _pack([groups[index] for index in members], length)
        for index, group in zip(members, packed, strict=True):
            groups[index] = group
        block_bytes.append(_block_bytes(packed))
    return groups, block_bytes


def _pack(groups: Sequence[CacheGroup], length: int) -> list[CacheGroup]:
    """One pool's groups, with the `pages_per_block` that wastes least on a sequence of `length`.

    Pages of unequal sizes fill a larger block better, but each group leaves its last block part
    empty, and has a spare one.
    """

    def page(group: CacheGroup) -> int:
        return max(group.page_bytes.values())

    def cost(packed: list[CacheGroup]) -> int:
        blocks = sum(group.blocks_held(length) + group.blocks_held(1) for group in packed)
        return blocks * max(_block_bytes(packed).values())

    largest = max(map(page, groups))
    candidates = (
        [replace(group, pages_per_block=count * largest // page(group)) for group in groups]
        for count in range(1, _MOST_LARGEST_PAGES + 1)
    )
    return min(candidates, key=cost)


def _block_bytes(groups: Sequence[CacheGroup]) -> dict[int, int]:
    """By rank, the least size that holds each group's pages and that each can step through."""
    sizes = {}
    for rank in sorted({rank for group in groups for rank in group.page_bytes}):
        present = [group for group in groups if rank in group.page_bytes]
        unit = lcm(*(group.block_unit(rank) for group in present))
        content = max(group.pages_per_block * group.page_bytes[rank] for group in present)
        sizes[rank] = -(-content // unit) * unit
    return sizes

"""A rank's KV memory: one allocation and one tensor of block tables, for all its cache groups."""

import math
import mmap
import sys
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.config.caches import SPARE_SLOTS, pages_for
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import NewPages

# Without it, Linux refuses a mapping that is larger than its memory, however little is written.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class _Addressing(NamedTuple):
    """Where one cache group's pages lie on this rank, counted in steps of `stride` bytes."""

    first_entry: int  # of its block table, among those of all groups
    stride: int
    pages_per_block: int
    block_steps: int
    page_steps: int
    spare_page: int  # the first of them

    def entry(self, page: int) -> int:
        """What a block table says for the driver's `page`."""
        block, place = divmod(page, self.pages_per_block)
        return block * self.block_steps + place * self.page_steps


class RankPool:
    """One rank's part of the KV pools (`config/pools.py`), from which `KvCache` takes layers.

    A block holds one group's pages end to end, and a page holds its layers end to end. Kernels
    expect a layer's pages to be adjacent. So each layer sees the whole allocation as an array of
    its own pages, starting at its place in the first one, and the table's entries skip the rest.

    A block comes with whatever another group left in it. Nothing reads a row before writing it.
    Each group has spare pages of its own, which start as zeros.
    """

    def __init__(self, plan: Plan, rank: int, kernels: Kernels) -> None:
        self._kernels = kernels
        self._groups = {i: g for i, g in enumerate(plan.cache_groups) if rank in g.page_bytes}
        sizes = [pool.bytes_on(rank) for pool in plan.kv_pools]
        self.memory = _zeros(sum(sizes), kernels.device)
        self._pools = self.memory.split(sizes)
        slots = plan.options.max_batch + SPARE_SLOTS
        entries = pages_for(plan.max_seq_len)
        self._width = max([entries, *(group.covering(1) for group in self._groups.values())])
        size = len(self._groups), slots, self._width
        tables = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        self._entries = tables.view(-1)
        self._tables = dict(zip(self._groups, tables, strict=True))
        self._addressing: dict[int, _Addressing] = {}

        spare_blocks = [pool.blocks for pool in plan.kv_pools]  # the next one in each
        for number, (index, group) in enumerate(self._groups.items()):
            block_bytes = plan.kv_pools[group.pool].block_bytes[rank]
            per_block = group.pages_per_block
            stride = block_bytes // per_block if group.per_request else group.block_unit(rank)
            page_steps = 1 if group.per_request else len(group.layers)
            first = spare_blocks[group.pool] * per_block
            steps = block_bytes // stride, page_steps
            addressing = self._addressing[index] = _Addressing(
                number * slots * self._width, stride, per_block, *steps, first
            )
            spare_pages = group.covering(1)
            spares = [addressing.entry(first + n % spare_pages) for n in range(self._width)]
            self._tables[index][-SPARE_SLOTS:] = upload(spares, kernels.device)
            spare_blocks[group.pool] += group.blocks_held(1)

    def layer(self, index: int, place: int, page: tuple[int, ...], dtype: torch.dtype) -> PagedKv:
        """The view of the layer at `place` among those of group `index`, with pages of `page`."""
        table = self._tables[index]
        stride = self._addressing[index].stride
        memory = self._pools[self._groups[index].pool]
        if self._groups[index].per_request:  # each layer's state is an entry of its own
            states = memory.view(dtype).view(-1, stride // dtype.itemsize)
            return PagedKv(states[:, : math.prod(page)], table[:, place:])
        return PagedKv(memory[place * stride :].view(dtype).view(-1, *page), table)

    def assign(self, updates: Sequence[NewPages], foreign_slots: Container[int] = ()) -> None:
        """Enter a step's pages in the block tables, with one upload and one kernel.

        The pages of `foreign_slots` are another attention group's. Here their entries name a spare
        page, where moving a tree's accepted rows does no harm.
        """
        entries: dict[int, int] = {}  # by their place among all tables' entries
        for update in updates:
            if addressing := self._addressing.get(update.group):
                first = addressing.first_entry + update.slot * self._width + update.first
                pages = update.pages
                if update.slot in foreign_slots and self._groups[update.group].copies > 1:
                    pages = [addressing.spare_page] * len(pages)
                entries.update(enumerate(map(addressing.entry, pages), first))
        if entries:
            values, places = upload([list(entries.values()), list(entries)], self._kernels.device)
            self._kernels.copy_rows(self._entries, values, target_rows=places)


def _zeros(size: int, device: torch.device) -> Tensor:
    """uint8 `[size]`."""
    if device.type != "cpu" or not size:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    # Anonymous memory is zero, and costs nothing until a page is first written.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8)

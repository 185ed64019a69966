"""One model's KV pages on one rank."""

import math
import mmap
from collections.abc import Sequence

import torch

from dist_specdec.config.caches import BUCKETS, page_shape, pages_for, state_words
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.kernels.transfer import upload
from dist_specdec.parallel.group import Group
from dist_specdec.protocol import NewPages


class KvCache:
    """One model's paged KV cache on one rank: a pool per layer, a block table per cache group.

    It has no lengths and no trim. The driver says which pages a slot has (`assign`), and a pass
    writes each row at its position and attends no further. So the rows of rejected drafts are never
    read again, and the next pass overwrites them.

    Past the driver's slots lie two spares, for warming up and for padding. All of their entries
    name one page, past the driver's pages.
    """

    def __init__(
        self,
        plan: Plan,
        draft: bool,
        kernels: Kernels,
        group: Group,
        target_layers: Sequence[PagedKv] = (),
    ) -> None:
        """`target_layers` are for a drafter that attends to the target's cache on this rank."""
        shape = (plan.draft.checkpoint if draft and plan.draft else plan.target).shape
        table_size = plan.options.max_batch + 2, pages_for(max(plan.max_seq_len, BUCKETS[-1]))
        groups = {index: g for index, g in enumerate(plan.cache_groups) if g.draft == draft}
        group_of = {(g.window, g.per_request): index for index, g in groups.items() if not g.source}
        self._tables = {
            index: torch.zeros(table_size, dtype=torch.int32, device=kernels.device)
            for index in groups
        }
        for index, table in self._tables.items():
            table[-2:] = plan.cache_groups[index].pages
        dtype = torch.float8_e4m3fn if plan.options.kv_cache_dtype == "float8" else kernels.dtype
        self.layers: list[PagedKv] = []

        def paged(index: int, page: tuple[int, ...], dtype: torch.dtype) -> PagedKv:
            size = plan.cache_groups[index].pages + 1, *page
            return PagedKv(_pool(size, dtype, kernels.device), self._tables[index])

        for number, layer in enumerate(shape.layers):
            if layer.borrows is not None:
                self.layers.append(target_layers[layer.borrows])
            elif shape.attends(number):
                page = page_shape(layer, group.rank, group.size)
                self.layers.append(paged(group_of[layer.window, False], page, dtype))
            elif mamba := shape.mamba_at(number):
                words = state_words(mamba, group.rank, group.size)
                self.layers.append(paged(group_of[None, True], (words,), torch.float32))
            else:  # an MLP keeps nothing
                self.layers.append(PagedKv(torch.empty(0), torch.empty(0)))
        # For cross-attention: a pool per layer, and each slot's last row in them.
        self.source = [
            paged(index, page_shape(layer, group.rank, group.size), dtype)
            for index in groups
            if groups[index].source
            for layer in shape.layers
        ]
        self.source_ends = torch.zeros(table_size[0], dtype=torch.int32, device=kernels.device)

    def assign(self, updates: Sequence[NewPages]) -> None:
        """Enter a step's pages in the block tables, where they are for this model's groups."""
        for update in updates:
            if (table := self._tables.get(update.group)) is not None:
                entries = slice(update.first, update.first + len(update.pages))
                table[update.slot, entries] = upload(update.pages, table.device)


def _pool(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor of zeros."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # Anonymous memory is zero, and costs nothing until a page is first written.
    length = math.prod(size) * dtype.itemsize
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(size)

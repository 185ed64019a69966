"""One model's KV pages on one rank."""

from collections.abc import Sequence

import torch

from dist_specdec.cache.pool import RankPool
from dist_specdec.config.caches import SPARE_SLOTS, page_shape, state_words
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.parallel.group import Group


class KvCache:
    """One model's paged KV cache on one rank: each layer's view of the rank's pool.

    It has no lengths and no trim. The driver says which pages a slot has (`RankPool.assign`), and
    a pass writes each row at its position and attends no further. So the rows of rejected drafts
    are never read again, and the next pass overwrites them.

    Past the driver's slots lie two spares, for warming up and for padding. All of a layer's entries
    for them name one page, past the driver's pages.
    """

    def __init__(
        self,
        plan: Plan,
        pool: RankPool,
        draft: bool,
        kernels: Kernels,
        group: Group,
        target_layers: Sequence[PagedKv] = (),
    ) -> None:
        """`target_layers` are for a drafter that attends to the target's cache on this rank."""
        shape = (plan.draft.checkpoint if draft and plan.draft else plan.target).shape
        self.pool = pool
        dtype = torch.float8_e4m3fn if plan.options.kv_cache_dtype == "float8" else kernels.dtype
        by_layer: dict[int, PagedKv] = {}
        self.source: list[PagedKv] = []  # for cross-attention, by layer
        self.groups: list[tuple[PagedKv, int]] = []  # of attention: the first layer, and how many
        for index, cache_group in enumerate(plan.cache_groups):
            if cache_group.draft != draft:
                continue
            for place, number in enumerate(cache_group.layers):
                if mamba := shape.mamba_at(number):
                    words = state_words(mamba, group.rank, group.size)
                    by_layer[number] = self.pool.layer(index, place, (words,), torch.float32)
                    continue
                members = group.size // cache_group.copies
                page = page_shape(shape.layers[number], group.rank % members, members)
                paged = self.pool.layer(index, place, page, dtype)
                if cache_group.source:
                    self.source.append(paged)
                else:
                    by_layer[number] = paged
            if not (cache_group.source or cache_group.per_request):
                self.groups.append((by_layer[cache_group.layers[0]], len(cache_group.layers)))

        nothing = PagedKv(torch.empty(0), torch.empty(0))  # what an MLP keeps
        self.layers: list[PagedKv] = []
        lenders = target_layers if shape.borrows_kv else self.layers
        for number, layer in enumerate(shape.layers):
            if layer.borrows is None:
                self.layers.append(by_layer.get(number, nothing))
            else:
                self.layers.append(lenders[layer.borrows])
        # Each slot's last row in `source`.
        slots = plan.options.max_batch + SPARE_SLOTS
        self.source_ends = torch.zeros(slots, dtype=torch.int32, device=kernels.device)

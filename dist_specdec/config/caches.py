"""The layout of the paged KV cache: its groups of layers, and how many pages each group gets.

A token's keys and values are a row, and `PAGE` rows are a page. Layers that keep the same rows,
such as all those with one sliding window, form a cache group with its own pool of pages.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import AttentionShape, MambaShape, ModelShape
from dist_specdec.config.sharding import by_kv_head, share
from dist_specdec.errors import ConfigError

PAGE = 16  # rows in a page
# The rows that a pass is padded to, for a CUDA graph. A larger pass hides its launches by itself.
BUCKETS = (1, 2, 4, 8, *range(16, 257, 16))
_DEFAULT_MEMORY = 2 << 30  # of KV on a rank, unless an option or a GPU's free memory says more
# Memory is shared among the pools as a typical sequence would use it. That is taken to be so many
# sliding windows long, and to hold so many pages beside its one recurrent state.
_WINDOWS = 4
_PAGES_PER_STATE = 64


def pages_for(rows: int) -> int:
    return -(-rows // PAGE)


@dataclass(frozen=True)
class CacheGroup:
    """The layers of one model that keep the same span of rows, and so share a block table."""

    draft: bool  # the drafter's, not the target's
    window: int | None  # if set, older rows are let go
    page_bytes: dict[int, int]  # by rank
    in_flight: int  # the most rows that one sequence writes in a step
    tokens_ahead: int = 0  # a finished row t also depends on so many tokens after t
    pages: int = 0  # in its pool, once `size_pools` has run
    rewrites: int = 0  # a sequence's last rows, which its next step may write again
    per_request: bool = False  # a page is one sequence's whole state, which no other can use
    source: bool = False  # it holds an encoder's output: written once, never trimmed or shared

    def covering(self, rows: int) -> int:
        """The entries that a block table needs for so many rows."""
        return min(rows, 1) if self.per_request else pages_for(rows)

    def first_needed(self, position: int) -> int:
        """The first page that a query at `position` reads."""
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE

    def held(self, length: int) -> int:
        """The most pages that a sequence of this length holds at once."""
        if self.window is None:
            return self.covering(length)
        reach = self.window - 1 + self.rewrites + self.in_flight
        return min(pages_for(length), pages_for(reach) + 1)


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
    shape: ModelShape, ranks: range, item_bytes: int, in_flight: int, draft: bool, tokens_ahead: int
) -> list[CacheGroup]:
    """The cache groups that a model needs on these ranks, with no pages yet."""
    attending = (layer for index, layer in enumerate(shape.layers) if shape.attends(index))
    cached = [layer for layer in attending if layer.borrows is None]
    groups = []
    for window in dict.fromkeys(layer.window for layer in cached):
        layers = [layer for layer in cached if layer.window == window]
        page_bytes = {
            rank: item_bytes * sum(prod(page_shape(layer, index, len(ranks))) for layer in layers)
            for index, rank in enumerate(ranks)
        }
        groups.append(CacheGroup(draft, window, page_bytes, in_flight, tokens_ahead))
    if shape.encoder:  # cross-attention has self-attention's heads
        groups.append(replace(groups[0], source=True))
    if shape.mamba:
        page_bytes = {
            rank: 4 * shape.mixers.count("mamba") * state_words(shape.mamba, index, len(ranks))
            for index, rank in enumerate(ranks)
        }
        groups.append(CacheGroup(draft, None, page_bytes, in_flight, per_request=True))
    return groups


def size_pools(
    groups: Sequence[CacheGroup],
    memory: int | None,
    model_limit: int,
    wanted: int | None,
    batch: int,
) -> tuple[list[CacheGroup], int]:
    """Return the groups with their page counts, and the longest sequence that is sure to fit.

    One sequence of that length always fits alone, so preempting the others always frees enough.
    The rest of the memory is shared as sequences a few windows long would use it, up to what a full
    batch holds.
    """
    ranks = {rank for group in groups for rank in group.page_bytes}
    longest = wanted or model_limit

    def cost(counts: list[int]) -> int:
        """The bytes that pools of these sizes take on the fullest rank."""
        pairs = list(zip(groups, counts, strict=True))
        # Each pool has one more page, for padding rows.
        return max(sum(g.page_bytes.get(rank, 0) * (n + 1) for g, n in pairs) for rank in ranks)

    def alone(length: int) -> list[int]:
        """The pages of each group that one sequence of this length needs."""
        return [group.held(length) for group in groups]

    def largest(limit: int, counts: Callable[[int], list[int]], budget: int) -> int:
        """The largest n up to `limit` whose `counts(n)` fit in `budget` bytes."""
        return bisect_right(range(1, limit + 1), budget, key=lambda n: cost(counts(n)))

    reserved = wanted or 2
    needed = cost(alone(reserved))
    if memory is None:
        memory = max(needed, _DEFAULT_MEMORY)
    if needed > memory:
        remedy = "raise it or lower max_seq_len" if wanted else "raise it"
        raise ConfigError(
            f"a sequence of {reserved} tokens needs {needed:,} bytes of KV per rank, but "
            f"kv_cache_memory is {memory:,}; {remedy}"
        )
    reserved = max(reserved, largest(longest, alone, memory // 2))

    def pools(pages: int) -> list[int]:
        """The pools' sizes, if a group that keeps every row has `pages`."""
        return [
            max(g.held(reserved), min(int(pages * part), batch * g.held(longest)))
            for g, part in zip(groups, parts, strict=True)
        ]

    def part(group: CacheGroup) -> float:
        """A group's pages for each page of a group that keeps every row."""
        if group.per_request:
            return 1 / min(_PAGES_PER_STATE, pages_for(longest))
        return min(1, max(1 / _WINDOWS, (group.window or longest) / longest))

    parts = [part(group) for group in groups]
    counts = pools(largest(_WINDOWS * batch * pages_for(longest), pools, memory))
    sized = [replace(group, pages=count) for group, count in zip(groups, counts, strict=True)]
    too_small = [group.pages * PAGE for group in sized if group.held(longest) > group.pages]
    return sized, min([longest, *too_small])

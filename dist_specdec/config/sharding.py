"""Tensor parallelism: how a tensor is divided among ranks, and which ranks hold which model."""

from dataclasses import dataclass

from dist_specdec.config.shapes import AttentionShape

OUTPUTS, INPUTS = 0, 1  # the axes of a matrix
# Kernels can end a sum at any multiple of the least grain, and gain nothing beyond the greatest.
MIN_GRAIN = 16
MAX_GRAIN = 128
_MLP_BLOCKS = 32  # enough for 3, 5, 6 or 7 ranks to get nearly equal shares
# An expert is narrow, and each of its leaves costs a rounding. So it is cut finely enough for so
# many ranks, whatever the heads. More of them do better with `expert_parallel`.
EXPERT_RANKS = 8


def nested_share(total: int, index: int, count: int) -> range:
    """One of `count` parts of `total` items. Twice the count cuts each of these parts in two."""
    return range(-(-total * index // count), -(-total * (index + 1) // count))


def share(total: int, rank: int, size: int) -> range:
    """One rank's part of `total` items that `size` ranks divide. No part exceeds the first.

    At a power of two the parts are nested, so that each is one subtree in `summation`. At any other
    degree, the first ranks take the remainder.
    """
    if size.bit_count() == 1:
        return nested_share(total, rank, size)
    count, extra = divmod(total, size)
    start = rank * count + min(rank, extra)
    return range(start, start + count + (rank < extra))


@dataclass(frozen=True)
class Split:
    """How a tensor is divided among ranks: one axis is cut into blocks, which stay whole.

    A block is an attention head, a group of Mamba heads, a run of an MLP's features, or a single
    feature or token.
    """

    axis: int
    blocks: int
    # With grouped-query attention it is the query heads that are divided. So many of them read each
    # KV head, and every rank that has one of those holds a copy of that block.
    readers: int = 1
    # If the axis is several tensors end to end, their lengths. Each is cut into `blocks`.
    sections: tuple[int, ...] = ()
    unit: int = 0  # if set, blocks start at multiples of this, and so may differ in length

    def held(self, rank: int, size: int) -> range:
        """The blocks that one of `size` ranks holds."""
        readers = share(self.blocks * self.readers, rank, size)
        return range(readers.start // self.readers, -(-readers.stop // self.readers))

    def edge(self, length: int, block: int) -> int:
        """Where a block starts, on an axis or a section of this length."""
        unit = self.unit or length // self.blocks
        return min(length, nested_share(-(-length // unit), block, self.blocks).start * unit)

    def spans(self, length: int, rank: int, size: int) -> list[range]:
        """The indices that a rank holds of an axis of this length: a range for each section."""
        held = self.held(rank, size)
        spans = []
        offset = 0
        for section in self.sections or (length,):
            start, stop = self.edge(section, held.start), self.edge(section, held.stop)
            spans.append(range(offset + start, offset + stop))
            offset += section
        return spans


def by_feature_run(width: int, heads: int, axis: int) -> Split:
    """The split of an MLP's `width` features, in a model that as many ranks as `heads` can hold.

    Blocks start at multiples of a unit that is as coarse as those ranks allow, so that they seldom
    cut a quantized matrix's groups. In a very narrow MLP, some ranks may hold none.
    """
    ranks = 1 << (heads - 1).bit_length()  # rounded up to a power of two, to halve evenly
    unit = MAX_GRAIN
    while unit > MIN_GRAIN and width < ranks * unit:
        unit //= 2
    return Split(axis, min(max(ranks, _MLP_BLOCKS), -(-width // unit)), unit=unit)


def expert_ranks(width: int) -> int:
    """The number of ranks that `by_feature_run` should cut an expert of this width for.

    With 9 to 15 of the coarsest runs, as GLM-4.5 and Qwen3-235B would have, some of 8 ranks would
    hold twice as much as others. Those are cut in runs of half the length.
    """
    is_lopsided = EXPERT_RANKS < width / MAX_GRAIN < 2 * EXPERT_RANKS
    return 2 * EXPERT_RANKS if is_lopsided else EXPERT_RANKS


def by_query_head(layer: AttentionShape, axis: int = OUTPUTS) -> Split:
    """The split of an attention layer's query and output projections."""
    return Split(axis, layer.heads)


def by_kv_head(layer: AttentionShape) -> Split:
    """The split of an attention layer's key and value projections, and so of its KV cache."""
    return Split(OUTPUTS, layer.kv_heads, readers=layer.heads // layer.kv_heads)


def head_share(layer: AttentionShape, rank: int, size: int) -> tuple[range, range]:
    """A rank's query heads, and the KV heads they read, which other ranks may hold too."""
    return by_query_head(layer).held(rank, size), by_kv_head(layer).held(rank, size)


@dataclass(frozen=True)
class Placement:
    """The ranks that hold the target, and those that hold the draft."""

    target: range
    draft: range

    @property
    def world(self) -> range:
        """All ranks."""
        return range(max(self.target.stop, self.draft.stop))

    def attention_groups(self, attention_dp: int, draft: bool) -> int:
        """The groups that attend for one model. A drafter has the target's if it has its ranks."""
        return 1 if draft and self.draft != self.target else attention_dp

    def role(self, rank: int) -> str:
        roles = (("target", self.target), ("draft", self.draft))
        return "+".join(name for name, ranks in roles if rank in ranks)

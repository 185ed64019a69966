"""Tensor parallelism: how a tensor is divided among ranks, and which ranks hold which model."""

from dataclasses import dataclass

from dist_specdec.config.shapes import AttentionShape

OUTPUTS, INPUTS = 0, 1  # the axes of a matrix


def share(total: int, rank: int, size: int) -> range:
    """One rank's part of `total` items that `size` ranks divide. The first take any remainder."""
    count, extra = divmod(total, size)
    start = rank * count + min(rank, extra)
    return range(start, start + count + (rank < extra))


@dataclass(frozen=True)
class Split:
    """How a tensor is divided among ranks: one axis is cut into equal blocks, which stay whole.

    A block is an attention head, a group of Mamba heads, or a single feature or token.
    """

    axis: int
    blocks: int
    # With grouped-query attention it is the query heads that are divided. So many of them read each
    # KV head, and every rank that has one of those holds a copy of that block.
    readers: int = 1
    # If the axis is several tensors end to end, their lengths. Each is cut into `blocks`.
    sections: tuple[int, ...] = ()

    def held(self, rank: int, size: int) -> range:
        """The blocks that one of `size` ranks holds."""
        readers = share(self.blocks * self.readers, rank, size)
        return range(readers.start // self.readers, -(-readers.stop // self.readers))

    def spans(self, length: int, rank: int, size: int) -> list[range]:
        """The indices that a rank holds of an axis of this length: a range for each section."""
        held = self.held(rank, size)
        spans = []
        offset = 0
        for section in self.sections or (length,):
            width = section // self.blocks
            spans.append(range(offset + held.start * width, offset + held.stop * width))
            offset += section
        return spans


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

    def role(self, rank: int) -> str:
        roles = (("target", self.target), ("draft", self.draft))
        return "+".join(name for name, ranks in roles if rank in ranks)
